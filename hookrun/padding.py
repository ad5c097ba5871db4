"""Which positions of a sequence are real, from the model's arguments."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

# torch's own names, whose sense is the reverse. A bare `mask` is used in both senses, so it tells nothing.
_FLAGS_PADDING = ("padding_mask", "key_padding_mask", "src_key_padding_mask")


def real_positions(arguments: Mapping[str, Any], ndim: int) -> Tensor | None:
    """`ndim` is 1 for a sample's arguments, and 2 for a batch's."""
    masks = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim == ndim}
    if "attention_mask" in masks:
        return masks["attention_mask"] != 0
    for name in _FLAGS_PADDING:
        # A `padding_mask` that flags the first position is more likely of the other sense.
        if name in masks and not (name == "padding_mask" and masks[name][..., 0].any()):
            return masks[name] == 0
    return None
