import pytest

from hookrun.config.composer import Composer
from hookrun.config.grid import Grid
from hookrun.config.sources import find_root_config


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sweep():
    def runs(*overrides, name=None, folders=(), multirun=True):
        grid = Grid(Composer(find_root_config(name, folders), folders), overrides, multirun)
        return grid.with_globs_expanded(grid.unexpanded_runs())

    return runs


@pytest.fixture
def compose(sweep):
    def config(*overrides, **where):
        [run] = sweep(*overrides, multirun=None, **where)
        return run.config

    return config


@pytest.fixture
def write(tmp_path):
    def written(name, text="", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return name

    return written
