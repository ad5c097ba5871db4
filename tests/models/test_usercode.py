import hashlib
import sys

import pytest

from hookrun.common.usercode import load_function, source_digest
from hookrun.errors import BadInput


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)

    return write


def test_siblings_and_dataclasses_work_and_a_file_runs_once(write):
    source = "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\nclass Size:\n    n: int\n"
    write("lab/sizes.py", source)
    write("lab/nets.py", "from sizes import Size\ndef build():\n    return Size(3)\n")
    size = load_function("lab/sizes.py:Size", "key")
    assert load_function("lab/nets.py:build", "key")() == size(3)
    assert load_function("./lab/sizes.py:Size", "key") is size
    assert source_digest("lab/sizes.py:Size") == hashlib.sha256(source.encode()).hexdigest()


def test_a_file_in_a_package_by_path_and_by_name(write):
    write("lab/__init__.py", "")
    write("lab/parts.py", "WIDTH = 4\n")
    write("lab/nets.py", "from .parts import WIDTH\ndef build():\n    return WIDTH\n")
    assert load_function("lab/nets.py:build", "key")() == load_function("lab.nets:build", "key")() == 4
    assert source_digest("lab.nets:build") == source_digest("lab/nets.py:build") is not None
    assert source_digest("lab.absent:build") is None


def test_files_of_one_name_stay_apart_and_an_edit_is_seen(write):
    for value, name in enumerate(["a/net.py", "b/net.py", "a/net.py", "a/json.py"]):
        write(name, f"def value():\n    return {value}\n")
        assert load_function(f"{name}:value", "key")() == value
    assert hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "net.py", "file.py:fn"),
        ("", "nett.py:build", "Did you mean net.py"),
        ("", "nett:build", "no module 'nett'.*Did you mean net"),
        ("def build(): ...", "net.py:biuld", "Did you mean build"),
        ("def make(): ...", "net.py:build", "It defines make"),
        ("nets = {}", "net.py:nets.build", "has no 'nets.build'"),
        ("build = 3", "net.py:build", "not a function"),
        ("\ndef build(:", "net.py:build", r"SyntaxError.*net\.py:2"),
        ("\n\nimport no_such_library", "net:build", r"no_such_library.*net\.py:3"),
        ("raise SystemExit(2)", "net.py:build", "__main__"),
    ],
)
def test_mistakes_name_their_fix(write, source, spec, message):
    write("net.py", source)
    with pytest.raises(BadInput, match=message):
        load_function(spec, "model.factory")
