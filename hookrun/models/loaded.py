"""The model under study, with what its source declares about it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hookrun.capturing.restore import preserved
from hookrun.common.causes import Finding
from hookrun.tensors.seeding import seeded

MAX_PIXELS = 175_000_000  # of a picture, before and after it is resized

Holds = Literal["pictures", "text", "tensors", "sounds", "volumes", "videos", "pairs"]


class Unfit(ValueError):
    """A transform's reason why the model cannot take this one sample."""


@dataclass
class InputSpec:
    """What kind of input the model takes, and how a stored sample is turned into it."""

    takes: Literal["pictures", "text", "sounds", "videos", "arrays", "unknown"] = "unknown"
    transform: Callable[[Any], Any] | None = None  # of what it `takes`, to a tensor or keyword arguments
    transform_is_users: bool = False  # it then gets text and arrays too, and may be random or not thread-safe
    notice: str = ""  # what was assumed about `transform` or `tokenizer`; a warning if the data needs them
    tokenizer: Any = None
    max_tokens: int | None = None
    vocabulary: int | None = None  # how many token ids the model has
    shift_right: Callable[[Tensor], Tensor] | None = None  # a decoder's inputs, from the tokens that it should give
    text_constants: dict[str, Tensor] = field(default_factory=dict)  # keyword arguments that go with every text
    synthesize: Callable[[torch.Generator], Any] | None = None  # makes one random input
    sample_rate: int | None = None  # of the mono wave that `transform` takes
    frames: int | None = None  # of a video
    pair: Callable[[Any, str], dict[str, Tensor]] | None = None  # a Pillow image and a text in; keyword arguments out
    advice: str = "Change the model or the data."  # for data of another kind than it `takes`
    further_keys: tuple[str, ...] = ()  # of `preprocess`, which only this model reads


@dataclass
class LoadedModel:
    """A module, with the facts that its library, config or checkpoint gives about it."""

    module: nn.Module
    name: str
    weights: str  # `pretrained`, `random`, `checkpoint` or `own`
    has_logits: bool | None = None  # None where the source does not say; the dry runs then decide
    has_class_token: bool | None = None
    output_names: list[str] | None = None  # the name of each class, by its index in the logits
    predicts_tokens: bool = False  # its classes are a vocabulary
    picture: Callable[[Tensor], Tensor] | None = None  # turns one preprocessed image back into (3, H, W) in 0..1
    provenance: dict[str, Any] = field(default_factory=dict)  # source, preprocessing, hashes of the user's files
    input_spec: InputSpec = field(default_factory=InputSpec)
    class_count: int | None = None
    missing_weights: str = ""  # why `pretrained=auto` got none; whether the run may go on depends on the data
    caveats: list[Finding] = field(default_factory=list)  # warnings that bear on every value, for the report

    def name_outputs(self, names: list[str] | None) -> None:
        """Take `names` for the classes, unless the model is known to have none, or another number of them."""
        if names and self.has_logits is not False and self.class_count in (None, len(names)):
            self.output_names = names


def declared_class_token(module: nn.Module, default: bool | None = None) -> bool | None:
    """Whether the token sequence starts with a class token; `default` if the module shows no sign of one."""
    if isinstance(declared := getattr(module, "has_class_token", None), bool):  # timm
        return declared
    if hasattr(module, "num_prefix_tokens") and hasattr(module, "cls_token"):  # timm's other transformers
        return module.cls_token is not None
    names = [
        name for name, _ in module.named_parameters() if name.endswith(("cls_token", "class_token", "class_embedding"))
    ]
    if any(name == "class_token" or "embeddings." in name for name in names):  # torchvision, transformers
        return True
    return None if names else default  # CaiT and its kin add theirs only in the last blocks


def first_convolution(module: nn.Module) -> nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
    """It hints at what a model takes that does not say."""
    return next((layer for layer in module.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)), None)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """For a trial of the model in eval mode, which leaves no trace."""
    with preserved(module), seeded(0), torch.no_grad():
        for layer in module.modules():
            layer.training = False
        yield


def comes_from(module: nn.Module, library: str) -> bool:
    """Whether the module's class, or one that it extends, is defined in `library`."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(module).__mro__)
