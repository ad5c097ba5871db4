"""Where Hydra finds configs: the user's files, then hookrun's own, then any timm name."""

import os
from collections.abc import Collection, Sequence
from functools import partial
from importlib import resources
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from hookrun.common.messages import did_you_mean
from hookrun.common.textfiles import read_text
from hookrun.config.hydra_private import FolderSource, declared_package, private_loader
from hookrun.config.keys import GROUPS, Values, defaults
from hookrun.config.yamlfiles import MAX_BYTES, adapt_for_hydra, parse_yaml
from hookrun.errors import BadInput

PRIMARY = "_hookrun_"  # includes the two below, so that either may be called `config`
_BUILT_IN_ROOT, _USER_ROOT = "_built_in_", "_yours_"
BUILT_IN = Path(str(resources.files("hookrun.configs")))
_SUFFIXES = (".yaml", ".yml")

# `${hookrun.packaged:experiment/ioi.jsonl}` is the path of a file among the built-in configs.
OmegaConf.register_new_resolver("hookrun.packaged", lambda name: str(BUILT_IN / name), replace=True)


def find_root_config(name: str | None, folders: Sequence[str]) -> Path | None:
    """The user's root config: `name` in one of their folders, or as a path. None means the built-in one alone."""
    for folder in folders:
        if not os.path.isdir(folder):
            raise BadInput(f"The config folder {folder} does not exist.")
    places = [*folders, "."] if name else folders
    name = os.path.expanduser(name or "config")
    for folder in places:
        for suffix in (*_SUFFIXES, ""):
            if os.path.isfile(path := Path(folder, name + suffix)):
                return path
    if name in ("config", "config.yaml"):
        return None
    nearby = [str(path) for folder in places for path in Path(folder, name).parent.glob("*.y*ml")]
    raise BadInput(f"There is no config file {name} in {' or '.join(places)}.{did_you_mean(name, nearby)}")


class _Folder(FolderSource):
    """A folder of YAML files. A user's are adapted for Hydra as they are read."""

    def __init__(self, path: Path | str, chosen: Collection[str] = ()) -> None:
        super().__init__("hookrun" if path == BUILT_IN else "user", os.path.abspath(path))
        self.chosen = chosen

    def find(self, config_path: str) -> Path | None:
        names = [config_path] if config_path.endswith(_SUFFIXES) else [config_path + end for end in _SUFFIXES]
        return next((path for name in names if os.path.isfile(path := Path(self.path, name))), None)

    def is_config(self, config_path: str) -> bool:
        return self.find(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        # A config often lies beside folders such as output/, which must not turn `output=` into a group.
        if config_path in defaults() and config_path not in GROUPS:
            return False
        return not config_path or any(Path(self.path, config_path).glob("*.y*ml"))

    def load_config(self, config_path: str) -> ConfigResult:
        if (path := self.find(config_path)) is None:
            raise ConfigLoadError(config_path)
        return self.load_file(path, group=config_path.rpartition("/")[0])

    def load_file(self, path: Path, group: str) -> ConfigResult:
        own = self.find("config")
        inherits = ["schema"] if own and own.resolve() != path.resolve() else ["schema", "config"]
        return self.load_text(read_text(path, max_bytes=MAX_BYTES), str(path), group, inherits)

    def load_text(self, text: str, name: str, group: str, inherits: Collection[str]) -> ConfigResult:
        package = declared_package(text)
        if not group or group.partition("/")[0] == "experiment":
            package = package or "_global_"
        is_global = package == "_global_"
        values = parse_yaml(text, name, "" if is_global else package or group)
        if is_global and (self.provider == "user" or group.startswith("experiment")):
            values = adapt_for_hydra(values, name, self.chosen, inherits)
        return self.result(values, package)

    def result(self, values: Values, package: str | None = None) -> ConfigResult:
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})


class _Generated(_Folder):
    """The configs that are no file of their own: the roots, the schema, and a model for each of timm's names."""

    def __init__(self, root: Path | Values | None, chosen: Collection[str]) -> None:
        super().__init__(BUILT_IN, chosen)
        self.root = root

    def is_config(self, config_path: str) -> bool:
        return config_path in (PRIMARY, _BUILT_IN_ROOT, _USER_ROOT, "schema") or config_path.startswith("model/")

    def is_group(self, config_path: str) -> bool:
        return config_path in ("", "experiment")

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return []

    def load_config(self, config_path: str) -> ConfigResult:
        if config_path == PRIMARY:
            # Hydra takes a search path from its primary config alone.
            searchpath = OmegaConf.select(self._user_root().config, "hydra.searchpath", default=[])
            hydra = {"hydra": {"searchpath": list(searchpath)}} if searchpath else {}
            return self.result({"defaults": [_BUILT_IN_ROOT, _USER_ROOT, "_self_"], **hydra})
        if config_path == _BUILT_IN_ROOT:
            return super().load_config("config")
        if config_path == _USER_ROOT:
            loaded = self._user_root()
            OmegaConf.select(loaded.config, "hydra", default={}).pop("searchpath", None)
            return loaded
        if config_path == "schema":
            return self.result(defaults())
        if not config_path.startswith("model/"):
            raise ConfigLoadError(config_path)
        loaded = super().load_config("model/timm")
        OmegaConf.update(loaded.config, "name", config_path.removeprefix("model/"))
        return loaded

    def _user_root(self) -> ConfigResult:
        if isinstance(self.root, Path):
            return _Folder(self.root.parent, self.chosen).load_file(self.root, group="")
        return self.result(
            adapt_for_hydra(self.root or {}, "the config", self.chosen, ("config", "schema")), "_global_"
        )


def config_loader(root: Path | Values | None, folders: Sequence[str], chosen: Collection[str]) -> ConfigLoader:
    """A loader for the user's `root` config and `folders`. `chosen` are the groups that the command line picks."""
    places: list[Path | str] = [*folders, *([root.parent] if isinstance(root, Path) else []), BUILT_IN]
    open_folder = partial(_Folder, chosen=chosen)
    return private_loader([open_folder(place) for place in places], _Generated(root, chosen), open_folder)
