"""Turns a config as people write it into one that Hydra composes as they mean it."""

from collections.abc import Collection
from typing import Any

from hookrun.config.keys import GROUPS, Values, assign
from hookrun.errors import BadInput

_NAMES_A_MODEL = ("_target_", "name", "factory")


def normalise(values: Values, name: str, chosen: Collection[str], inherited: Collection[str]) -> Values:
    """A root config or an experiment, as a patch on the built-in root config.

    `chosen` are the groups that the command line picks, which win over the file's own choice.
    `inherited` are the entries of a defaults list that the built-in root config already covers.
    """
    entries = values.get("defaults") or []
    if not isinstance(entries, list):
        raise BadInput(f"In {name}, `defaults` must be a list, such as `defaults: [{{model: resnet18}}]`.")
    included, choices = _split_defaults(entries, inherited)
    body: Values = {}
    for key, value in values.items():
        if key == "experiment":
            included.append({"/experiment": value})
        elif _is_group(str(key)) and isinstance(value, str | list):
            choices[key] = value
        elif key != "defaults" and not (value is None and key in (*GROUPS, "preprocess", "hydra")):
            assign(body, str(key), value)
    _settle_groups(body, choices, chosen)
    overrides = [{f"override /{group}": option} for group, option in choices.items()]
    return {"defaults": [*included, "_self_", *overrides], **body}


def _is_group(key: str) -> bool:
    return key in GROUPS or key.startswith("hydra/")


def _split_defaults(entries: list[Any], inherited: Collection[str]) -> tuple[list[Any], Values]:
    """The configs to include, and the option of each built-in group, whether or not `override` was written."""
    included: list[Any] = []
    choices: Values = {}
    for entry in entries:
        if isinstance(entry, dict) and len(entry) == 1:
            [(key, option)] = entry.items()
            group = str(key).rpartition(" ")[2].lstrip("/")
            if _is_group(group) or str(key).startswith("override "):
                choices[group] = option
                continue
        elif isinstance(entry, str):
            group, _, option = entry.lstrip("/").partition("/")
            if group in GROUPS and option:
                choices[group] = option
                continue
            if entry == "_self_" or entry.lstrip("/").removesuffix(".yaml") in inherited:
                continue
        included.append(entry)
    return included, choices


def _settle_groups(body: Values, choices: Values, chosen: Collection[str]) -> None:
    """A section that spells out a whole option stands for a choice in its group, and yields as a choice does."""
    if "hook" in body:
        choices.setdefault("hook", "none")
        if "hook" in chosen:
            del body["hook"]
    model, dataset = body.get("model"), body.get("dataset")
    if "model" in chosen and isinstance(model, dict) and any(model.get(key) for key in _NAMES_A_MODEL):
        del body["model"]
    if "dataset" in chosen and isinstance(dataset, dict):
        dataset.pop("_target_", None)
