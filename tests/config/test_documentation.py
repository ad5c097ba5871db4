import re
from operator import attrgetter
from pathlib import Path

import pytest

from hookrun.common.schema import AXES, KEYS, METHODS, METRICS, Config, Trait, keys_with
from hookrun.config.sources import BUILT_IN

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text("utf-8")


def test_every_key_and_option_is_documented(hookrun_cli):
    keys = [key for key, declared in KEYS.items() if declared.check and not key.endswith("_target_")]
    options = [path.stem for path in BUILT_IN.glob("*/*.yaml") if path.parent.name != "experiment"]
    assert [name for name in (*keys, *options, *METHODS, *METRICS, *AXES) if f"`{name}`" not in MANUAL] == []
    listed = re.findall(r"^  ([\w.]+)  +\S", hookrun_cli("--help").out, re.MULTILINE)
    assert [key for key in keys if key not in listed] == ["edit.kind"]  # which `edit=` sets


@pytest.mark.parametrize("group", keys_with(Trait.GROUP))
def test_the_help_names_a_groups_options(group):
    options = {path.stem for path in BUILT_IN.glob(f"{group}/*.yaml")} - {"backward"}  # an alias
    assert options and options <= set(KEYS[group].help.split(", "))


def test_every_default_passes_its_own_check():
    for key, declared in KEYS.items():
        default = attrgetter(key)(Config())
        if declared.check and default is not None:
            assert declared.check(default) == default, key


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text.split()[1])
def test_the_manuals_configs_compose(hookrun_cli, write, text):
    assert hookrun_cli("--config-name", write("job.yaml", text), "--cfg", "job").status == 0


@pytest.mark.parametrize("name", [path.stem for path in BUILT_IN.glob("experiment/*.yaml")])
def test_the_built_in_experiments_compose(hookrun_cli, name):
    assert hookrun_cli(f"+experiment={name}", "--cfg", "job").status == 0
