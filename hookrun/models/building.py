"""From a config to a `Subject`, through the builder that `model._target_` names."""

from torch import nn

from hookrun.models import custom
from hookrun.schema import Config
from hookrun.seeding import seeded
from hookrun.subject import Subject
from hookrun.usercode import load_builder, source_digest


def build_model(config: Config, module: nn.Module | None = None) -> Subject:
    """The configured model, or the user's own `module` as it is. The global random state is left alone."""
    # Builders seed again just before they construct. This covers what imports and transforms draw.
    with seeded(config.seed):
        if module is not None:
            subject = custom.adopt(config, module)
        else:
            subject = load_builder(config.model._target_, "model")(config)
    subject.provenance |= {"name": subject.name, "weights": subject.weights}
    if subject.missing_weights:
        subject.provenance["missing_weights"] = subject.missing_weights
    for key, spec in (("factory", config.model.factory), ("preprocess_factory", config.preprocess.factory)):
        if spec:
            subject.provenance[f"{key}_sha256"] = source_digest(spec)
    return subject
