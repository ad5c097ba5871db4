"""Each use of Hydra's and OmegaConf's private API still does what hookrun relies on."""

import ast
import inspect
from pathlib import Path

import pytest
import yaml
from hydra import version
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, RangeSweep
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf

from hookrun.config import composer, sources
from hookrun.config import hydra_private as private


def parse(text):
    return OverridesParser.create().parse_overrides([text])[0]


def test_no_other_module_uses_private_names():
    for path in set(Path(private.__file__).parent.glob("*.py")) - {Path(private.__file__)}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith(("hydra", "omegaconf")):
                assert not any("._" in f"{node.module}.{alias.name}" for alias in node.names), (path, node.lineno)
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("_"):
                assert ast.unparse(node.value) == "self" and not hasattr(ConfigSource, node.attr), (path, node.lineno)


@pytest.mark.parametrize("subclass", [private._Repository, private._NoSchemas])
def test_each_override_has_a_method_to_override(subclass):
    methods = {name: own for name, own in vars(subclass).items() if inspect.isfunction(own) and name != "__init__"}
    assert methods
    for name, own in methods.items():
        inherited = getattr(subclass.__base__, name)
        assert list(inspect.signature(own).parameters) == list(inspect.signature(inherited).parameters)


@pytest.mark.parametrize("name", ["initialize_sources", "get_schema_source", "_find_object_source"])
def test_hydra_calls_each_override(compose, monkeypatch, name):
    composer._built_in.cache_clear()
    calls, own = [], getattr(private._Repository, name)
    monkeypatch.setattr(private._Repository, name, lambda *given, **named: calls.append(name) or own(*given, **named))
    assert compose("model=lstm").model._target_
    assert calls


def test_the_loader_takes_only_hydras_own_configs_from_the_store(monkeypatch):
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", dict(store.repo))
    store.store("adam", {"rate": 1}, group="optimiser")
    loader = sources.config_loader(None, (), ())
    found = [private.group_exists(loader, group) for group in ("model", "hydra/launcher", "optimiser")]
    assert found == [True, True, False]
    with private.hydra_globals():  # with no name, Hydra loads its `_dummy_empty_config_`
        assert list(loader.load_configuration(None, [], RunMode.RUN)) == ["hydra"]


def test_a_folder_source_lists_its_configs(write, tmp_path):
    write("group/a.yaml")
    assert private.FolderSource("user", str(tmp_path)).list("group", None) == ["a"]


def test_the_globals_are_set_and_put_back(monkeypatch):
    monkeypatch.setattr(version.VersionBase.instance(), "version_base", None)
    version.setbase("1.2")
    with private.hydra_globals(OmegaConf.create({"hydra": {"job": {"name": "mine"}}})):
        assert (str(version.getbase()), OmegaConf.create({"a": "${hydra:job.name}"}).a) == ("1.3", "mine")
    assert (str(version.getbase()), HydraConfig.initialized()) == ("1.2", False)


def test_info_is_printed(hookrun_cli):
    assert "model/lstm" in hookrun_cli("model=lstm", "--info", "defaults").out


def test_a_launchers_context_has_the_loader_and_no_callbacks():
    context = private.launcher_context(loader := object())
    assert context.config_loader is loader and context.callbacks.callbacks == []


@pytest.mark.parametrize(("text", "package"), [("# @package a.b\nx: 1", "a.b"), ("x: 1", None), ("# @todo\n", None)])
def test_the_package_header_is_read(text, package):
    assert private.declared_package(text) == package


def test_yaml_is_read_as_omegaconf_reads_it():
    assert private.yaml_loader("a: 1e3\nb: 2024-01-02").get_single_data() == {"a": 1000.0, "b": "2024-01-02"}
    with pytest.raises(yaml.YAMLError, match="duplicate key a"):
        private.yaml_loader("a: 1\na: 2").get_single_data()


@pytest.mark.parametrize(("text", "kind"), [("glob(*)", Glob), ("1,2", ChoiceSweep), ("range(3)", RangeSweep)])
def test_a_sweep_keeps_its_kind(text, kind):
    assert type(private.parsed_value(parse(f"key={text}"))) is kind


def test_a_sweeps_elements_become_values_and_text():
    elements = list(parse("key=1,'a b',[2,'c']").sweep_iterator())
    assert [private.element_value(element) for element in elements] == [1, "a b", [2, "c"]]
    assert [private.element_text(element) for element in elements] == ["1", "'a b'", "[2,'c']"]
