"""The model under study, with what its source declares about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


@dataclass
class Subject:
    module: nn.Module
    name: str
    weights: str  # `pretrained`, `random`, `checkpoint` or `own`
    has_logits: bool | None = None  # None where the source does not say; the dry runs then decide
    has_class_token: bool | None = None
    output_names: list[str] | None = None
    picture: Callable[[Tensor], Tensor] | None = None  # turns one preprocessed image back into (3, H, W) in 0..1
    provenance: dict[str, Any] = field(default_factory=dict)  # source, preprocessing, hashes of the user's files
