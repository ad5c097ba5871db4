"""Every use of Hydra's and OmegaConf's private API. tests/config/test_hydra_private.py fails if one of them changes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from omegaconf._utils import get_yaml_loader


class FolderSource(FileConfigSource):
    """Hydra's source for a folder of configs, to be extended through the public methods of `ConfigSource`."""


class _NoSchemas(FolderSource):
    def load_config(self, config_path: str) -> ConfigResult:
        raise ConfigLoadError(config_path)


class _Repository(ConfigRepository):
    """Takes Hydra's own configs from the process-wide ConfigStore, and none that the calling program stored."""

    def __init__(
        self,
        search_path: ConfigSearchPath,
        folders: Sequence[ConfigSource],
        generated: ConfigSource,
        open_folder: Callable[[str], ConfigSource],
    ) -> None:
        self.folders, self.generated, self.open_folder = folders, generated, open_folder
        super().__init__(search_path)

    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        *searched, store = [
            self.open_folder(source.path) if source.scheme() == "file" else source for source in self.sources
        ]
        self.sources = [*self.folders, *searched, self.generated, store]

    def get_schema_source(self) -> ConfigSource:
        return _NoSchemas("schema", "")

    def _find_object_source(self, config_path: str, object_type: ObjectType | None) -> ConfigSource | None:
        if config_path == "schema" and object_type == ObjectType.CONFIG:
            return self.generated
        source = super()._find_object_source(config_path, object_type)
        return None if source is self.sources[-1] and not config_path.startswith(("hydra/", "_dummy")) else source


def private_loader(
    folders: Sequence[ConfigSource], generated: ConfigSource, open_folder: Callable[[str], ConfigSource]
) -> ConfigLoader:
    """A loader that neither needs nor touches a calling program's GlobalHydra.

    It searches `folders`, then `hydra.searchpath` (each folder through `open_folder`), then `generated`.
    The config `schema` always comes from `generated`.
    """
    search_path = create_config_search_path(None)
    loader = ConfigLoaderImpl(search_path)
    loader.repository = _Repository(search_path, folders, generated, open_folder)
    return loader


@contextmanager
def hydra_globals(config: DictConfig | None = None) -> Iterator[None]:
    """Set the process-wide state that Hydra reads, and put back the caller's. `${hydra:KEY}` reads `config`."""
    base, current = version.VersionBase.instance(), HydraConfig.instance()
    before = base.version_base, current.cfg
    version.setbase("1.3")
    current.cfg = cast(Any, config)
    if not OmegaConf.has_resolver("hydra"):
        setup_globals()
    try:
        yield
    finally:
        # Looked up anew, since a launcher that runs a task in this process replaces them by copies.
        version.VersionBase.instance().version_base, HydraConfig.instance().cfg = before


def group_exists(loader: ConfigLoader, group: str) -> bool:
    return cast(ConfigLoaderImpl, loader).repository.group_exists(group)


def show_info(loader: ConfigLoader, topic: str, config_name: str, overrides: Sequence[str]) -> None:
    """Print what Hydra's `--info` prints, through the root logger."""
    Hydra("hookrun", loader).show_info(topic, config_name, list(overrides))


def launcher_context(loader: Any) -> HydraContext:
    """What a launcher is set up with: `loader` for its `load_sweep_config`, and no callbacks."""
    return HydraContext(config_loader=loader, callbacks=Callbacks())


def declared_package(text: str) -> str | None:
    """The package that a config's `# @package` header names."""
    try:
        return ConfigSource._get_header_dict(text[:512])["package"]
    except ValueError:  # a comment that merely starts with @
        return None


def yaml_loader(text: str) -> Any:
    """PyYAML's safe loader as OmegaConf sets it up: `1e3` is a float, a date is text, and a repeated key an error."""
    return get_yaml_loader()(text)


def parsed_value(override: Override) -> Any:
    """An override's value as the grammar left it, such as a `Glob`, a `ChoiceSweep` or a `RangeSweep`."""
    return override._value


def element_value(element: Any) -> Any:
    """One element of a sweep, as a plain value."""
    return Override._convert_value(element)


def element_text(element: Any) -> str:
    """One element of a sweep, as it would be typed."""
    return Override._get_value_element_as_str(element)
