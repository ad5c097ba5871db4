import re
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

from hookrun.common.schema import Config
from hookrun.config.sources import BUILT_IN
from hookrun.config.validation import AXES, CHECKS, METHODS, METRICS

MANUAL = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text("utf-8")


def schema_keys(section=None, prefix=""):
    section = section or Config()
    for field in fields(section):
        value = getattr(section, field.name)
        yield from schema_keys(value, f"{field.name}.") if is_dataclass(value) else [prefix + field.name]


def test_every_key_is_checked():
    assert set(schema_keys()) == set(CHECKS)


def test_every_key_and_option_is_documented(hookrun_cli):
    keys = [key for key in schema_keys() if not key.endswith("_target_")]
    options = [path.stem for path in BUILT_IN.glob("*/*.yaml") if path.parent.name != "experiment"]
    assert [name for name in (*keys, *options, *METHODS, *METRICS, *AXES) if f"`{name}`" not in MANUAL] == []
    words = re.findall(r"\w+", hookrun_cli("--help").out)
    assert [key for key in (*keys, *METHODS) if key.rpartition(".")[2] not in words] == []


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text.split()[1])
def test_the_manuals_configs_compose(hookrun_cli, write, text):
    assert hookrun_cli("--config-name", write("job.yaml", text), "--cfg", "job").status == 0


@pytest.mark.parametrize("name", [path.stem for path in BUILT_IN.glob("experiment/*.yaml")])
def test_the_built_in_experiments_compose(hookrun_cli, name):
    assert hookrun_cli(f"+experiment={name}", "--cfg", "job").status == 0
