"""What every builder does: check its keys, call a constructor under the seed, and settle the weights."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from hookrun.common.schema import Config, ModelConfig
from hookrun.common.usercode import blame
from hookrun.errors import BadInput
from hookrun.models.checkpoints import load_checkpoint
from hookrun.models.downloads import Unavailable
from hookrun.tensors.seeding import any_accelerator, seeded

Fetched = TypeVar("Fetched")

_SOURCES_THAT_READ = {
    "name": "model=timm, model=torchvision or model=hf",
    "factory": "model=custom",
    "trust_remote_code": "model=hf",
    "adapter": "model=hf",
}


def check_keys(model: ModelConfig, source: str, *, reads: tuple[str, ...] = ()) -> None:
    """Refuse the keys that `source` would ignore. `reads` are those that it uses, of which the first is required."""
    for key, sources in _SOURCES_THAT_READ.items():
        if getattr(model, key) and key not in reads:
            raise BadInput(f"model.{key} has no effect on a {source} model. Remove it, or choose {sources}.")
    if reads and not getattr(model, reads[0]):
        example = "file.py:fn" if reads[0] == "factory" else "NAME"
        raise BadInput(f"model={source} needs model.{reads[0]}={example}.")


def construct(config: Config, name: str, constructor: Callable[[], object]) -> tuple[nn.Module, list[str] | None]:
    """Call `constructor` under the seed and load `model.checkpoint`. Gives the module and the file's class names."""
    arguments = f" with model.kwargs={config.model.kwargs}" if config.model.kwargs else ""
    with blame(f"Building {name}{arguments}"), seeded(config.seed, any_accelerator()):
        module = constructor()
    if not isinstance(module, nn.Module):
        raise BadInput(f"{name} returned {type(module).__name__}. It must return the model, a torch.nn.Module.")
    file, key = config.model.checkpoint, config.model.checkpoint_key
    return module, load_checkpoint(module, file, key) if file else None


def fetch_weights(model: ModelConfig, fetch: Callable[[], Fetched]) -> tuple[Fetched | None, str]:
    """Call `fetch` if published weights are wanted. Gives its result, or None and the reason why it failed."""
    if model.checkpoint or model.pretrained is False:
        return None, ""
    try:
        return fetch(), ""
    except Unavailable as reason:
        if model.pretrained is True:
            raise BadInput(
                f"The pretrained weights of {model.name} cannot be had: {reason}. "
                "Give a file with model.checkpoint=, or use random weights with model.pretrained=false."
            ) from reason
        return None, str(reason)


def origin(model: ModelConfig, *, pretrained: bool = False, otherwise: str = "random") -> str:
    """The value of `LoadedModel.weights`."""
    return "checkpoint" if model.checkpoint else "pretrained" if pretrained else otherwise
