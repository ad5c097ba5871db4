"""What a module says about itself, read without importing the library that it came from."""

from torch import nn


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


def declared_logits(module: nn.Module) -> bool | None:
    """Whether a timm model, whose head its owner may have changed, ends in one. None for any other module."""
    if not getattr(module, "pretrained_cfg", None):
        return None
    head = getattr(module, "get_classifier", nn.Identity)()  # a `features_only` model has none
    return not all(isinstance(part, nn.Identity) for part in (head if isinstance(head, tuple) else [head]))


def comes_from(module: nn.Module, library: str) -> bool:
    """Whether the module's class, or one that it extends, is defined in `library`."""
    return any(kind.__module__.partition(".")[0] == library for kind in type(module).__mro__)
