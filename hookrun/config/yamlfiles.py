"""YAML configs: read within limits and with names as they were typed, adapted for Hydra, and written."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from hookrun.common.messages import log
from hookrun.config.hydra_private import yaml_loader
from hookrun.config.keys import GROUPS, TEXT, Values, assign, escape, map_text
from hookrun.errors import BadInput

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

_STRING, _NULL = "tag:yaml.org,2002:str", "tag:yaml.org,2002:null"
_SWEEP_PARAMS = "hydra.sweeper.params."
_NAMES_A_MODEL = ("_target_", "name", "factory")


def parse_yaml(text: str, name: str, package: str = "") -> Values:
    """The keys in `text`. `package` is where they go in the config, and `name` is for messages."""
    if len(text) > MAX_BYTES:
        raise BadInput(f"{name} is larger than {MAX_BYTES:,} bytes, the limit for a config.")
    # What pasting from a web page brings along: a code fence, and no-break spaces where YAML needs plain ones.
    text = re.sub(r"\A\s*```\w*$|^```\s*\Z", "", text, flags=re.MULTILINE)
    text = re.sub(r"(?m)(^[ \xa0-]+|: ?\xa0+)", lambda found: found[0].replace("\xa0", " "), text)
    try:
        loader = yaml_loader(text)
        root = loader.get_single_node()
        if root is None:
            log.warning("%s is empty, so it changes nothing.", name)
            return {}
        for count, (key, node, depth) in enumerate(_walk(root, package, 0)):
            if depth > MAX_DEPTH:
                raise RecursionError
            if count > MAX_VALUES:
                raise BadInput(f"{name} holds more than {MAX_VALUES:,} values once its aliases are expanded.")
            if isinstance(node, yaml.ScalarNode) and node.tag != _NULL and _is_text(key):
                node.tag = _STRING
        values = loader.construct_document(root)
    except RecursionError:
        raise BadInput(f"{name} is nested more than {MAX_DEPTH} levels deep, the limit for a config.") from None
    except (yaml.YAMLError, ValueError, TypeError) as error:
        if isinstance(error, BadInput):
            raise
        raise BadInput(f"{name} is not valid YAML: {_describe(error)}") from None
    if not isinstance(values, dict):
        raise BadInput(f"{name} must hold `key: value` lines, with a space after each colon.")
    unshared: Values = map_text(values, str)  # an alias must not change along with its anchor
    return unshared


def _walk(node: yaml.Node, key: str, depth: int) -> Iterator[tuple[str, yaml.Node, int]]:
    yield key, node, depth
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _walk(item, key, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        for name, item in node.value:
            yield from _walk(name, "?", depth + 1)
            part = name.value if isinstance(name, yaml.ScalarNode) else "?"
            yield from _walk(item, key if part == "<<" else f"{key}.{part}".lstrip("."), depth + 1)


def _is_text(key: str) -> bool:
    return key in TEXT or key.startswith(_SWEEP_PARAMS)


def _describe(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return " ".join(str(error).split()) + "."
    problem = f"line {error.problem_mark.line + 1}: {error.problem}."
    if "'\\t'" in problem:
        return f"{problem} Indent with spaces, not tabs."
    if problem.endswith(tuple(f"duplicate key {group}." for group in GROUPS)):
        return f"{problem} Beside a line such as `model: hf`, write that group's keys with a dot: `model.name: ...`."
    if "escape" in f"{problem} {error.context}":
        return f"{problem} Put text that holds a backslash in single quotes."
    if "alias" in f"{problem} {error.context}" or "cannot start" in problem or "flow" in str(error.context):
        return f"{problem} Put quotes around a name that starts with * or @, or that holds braces inside [...]."
    return problem


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: Any, text: str) -> Any:
    # OmegaConf reads `1e3` as a float, where PyYAML sees no need for quotes. In double quotes, a character may be
    # spelt out for the terminal and still read back the same.
    style = '"' if not text.isprintable() else "'" if text[:1] in "+-.0123456789" else None
    return dumper.represent_scalar(_STRING, text, style=style)


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True))


def dump_yaml(values: Any, *, literal: bool = True) -> str:
    """YAML that reads back as `values`. If `literal`, no `${` in it starts an interpolation."""
    values = map_text(values, escape) if literal else values
    text: str = yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
    return text


def adapt_for_hydra(values: Values, name: str, chosen: Collection[str], inherited: Collection[str]) -> Values:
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
    _choose_groups_from_sections(body, choices, chosen)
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


def _choose_groups_from_sections(body: Values, choices: Values, chosen: Collection[str]) -> None:
    """Treat a section that spells out a whole option as a choice in its group, which the command line overrides."""
    if "hook" in body:
        choices.setdefault("hook", "none")
        if "hook" in chosen:
            del body["hook"]
    model, dataset = body.get("model"), body.get("dataset")
    if "model" in chosen and isinstance(model, dict) and any(model.get(key) for key in _NAMES_A_MODEL):
        del body["model"]
    if "dataset" in chosen and isinstance(dataset, dict):
        dataset.pop("_target_", None)
