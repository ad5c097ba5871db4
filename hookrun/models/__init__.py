"""Build the model under study, with its weights and its preprocessing."""

from torch import nn

from hookrun.common.schema import Config
from hookrun.common.usercode import load_builder, source_digest
from hookrun.errors import BadInput
from hookrun.models import custom
from hookrun.models.caveats import collect_caveats
from hookrun.models.loaded import LoadedModel
from hookrun.tensors.seeding import seeded

__all__ = ["build_model"]


def build_model(config: Config, module: nn.Module | None = None) -> LoadedModel:
    """The configured model, or the user's own `module` as it is. The global random state is left alone."""
    if config.model.checkpoint_key and not config.model.checkpoint:
        raise BadInput("model.checkpoint_key chooses among the weights in a file. Name it with model.checkpoint=.")
    # Builders seed again just before they construct. This covers what imports and transforms draw.
    with seeded(config.seed), collect_caveats() as caveats:
        if module is not None:
            loaded = custom.adopt(config, module)
        else:
            loaded = load_builder(config.model._target_, "model")(config)
    if config.prompts and "prompts" not in loaded.provenance:
        raise BadInput(
            f"prompts= needs a transformers model that scores pictures against texts, as CLIP and SigLIP do, and "
            f"{loaded.name} does not. Remove it, or use model=hf. Texts for a language model go in dataset.path=."
        )
    loaded.caveats += caveats
    loaded.provenance |= {"name": loaded.name, "weights": loaded.weights}
    if loaded.missing_weights:
        loaded.provenance["missing_weights"] = loaded.missing_weights
    for key, spec in (("factory", config.model.factory), ("preprocess_factory", config.preprocess.factory)):
        if spec:
            loaded.provenance[f"{key}_sha256"] = source_digest(spec)
    return loaded
