"""From a config to a `Subject`, through the builder that `model._target_` names."""

import pkgutil

from torch import nn

from hookrun.models import custom
from hookrun.schema import Config
from hookrun.seeding import seeded
from hookrun.subject import Subject
from hookrun.usercode import blame, source_digest


def build_model(config: Config, module: nn.Module | None = None) -> Subject:
    """The configured model, or the user's own `module` as it is. The global random state is left alone."""
    # Builders seed again just before they construct. This covers what imports and transforms draw.
    with seeded(config.seed):
        if module is not None:
            subject = custom.adopt(config, module)
        else:
            inferred = "custom" if config.model.factory else "from_timm"
            target = config.model._target_ or f"hookrun.models.{inferred}.build"
            with blame(f"model._target_={target}"):
                builder = pkgutil.resolve_name(target)
            subject = builder(config)
    subject.provenance |= {"name": subject.name, "weights": subject.weights}
    if subject.missing_weights:
        subject.provenance["missing_weights"] = subject.missing_weights
    for key, spec in (("factory", config.model.factory), ("preprocess_factory", config.preprocess.factory)):
        if spec:
            subject.provenance[f"{key}_sha256"] = source_digest(spec)
    return subject
