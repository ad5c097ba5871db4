from dataclasses import replace

import pytest
import yaml

from hookrun.errors import BadInput

OVERRIDES = ("model=resnet18", "hook=[forward,attention]", "layers=[1.10,layer4]", "model.pretrained=false")
REST = "layers: [1.10, layer4]\noutput: r.h5\n"
SECTION = "model:\n  pretrained: false\n"
FORMS = {
    "plain values": "model: resnet18\nmodel.pretrained: no\nhook: [forward, attention]\n",
    "groups": f"defaults:\n  - model: resnet18\n  - hook: [forward, attention]\n{SECTION}",
    "on root": f"defaults: [config, override model: resnet18, override /hook: [forward, attention], _self_]\n{SECTION}",
    "header": f"# @package _global_\ndefaults: [/model/resnet18]\nhook: [forward, attention]\nmodes:\n{SECTION}",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_equals_the_overrides(compose, write, form):
    expected = compose(*OVERRIDES, "output=r.h5")
    write("conf/job.yaml", FORMS[form] + REST)
    write("conf/experiment/job.yaml", FORMS[form] + REST)
    assert compose(name="conf/job.yaml") == expected
    assert compose("+experiment=job", folders=["conf"]) == expected


@pytest.mark.parametrize(
    ("file", "name", "folders"),
    [
        ("job.yml", "job.yml", []),
        ("job.yaml", "job", []),
        ("config.yaml", "config", []),
        ("c/config.yaml", None, ["c"]),
        ("c/schema.yaml", "schema", ["c"]),
        ("c/model.yaml", "model.yaml", ["c"]),
        ("é (1)/my job.yaml", "é (1)/my job.yaml", []),
    ],
)
def test_any_file_name(compose, write, file, name, folders):
    write(file, "defaults: [config, _self_]\nseed: 7\n")
    config = compose(name=name, folders=folders)
    assert (config.seed, list(config.hook)) == (7, ["tensor"])


def test_a_config_in_the_working_folder_is_not_read_unasked(compose, write):
    write("config.yaml", "seed: 7\n")
    assert compose().seed == 0


def test_the_command_line_wins_over_an_experiment_over_the_root(compose, write):
    write("job.yaml", "model: lstm\nseed: 1\nreduce: mean\nhook: forward\n")
    write("experiment/e.yaml", "model: resnet18\nseed: 2\nhook: attention\n")
    config = compose("experiment=e", "hook=none", name="job")
    assert (config.model.name, config.seed, config.reduce, config.hook) == ("resnet18.a1_in1k", 2, "mean", {})


def test_own_options_and_includes(compose, write):
    write("c/model/mine.yaml", "defaults: [custom, _self_]\nfactory: m.py:build\n")
    write("c/base.yaml", "model: mine\nblock: 3\n")
    write("c/job.yaml", "defaults: [base, _self_]\nlayers: blocks.${block}\n")
    config = compose("block=4", name="c/job")
    assert (config.model, config.layers) == (compose("model=custom", "model.factory=m.py:build").model, ["blocks.4"])


def test_a_search_path(compose, write, tmp_path):
    write("elsewhere/experiment/e.yaml", "seed: 5\n")
    write("job.yaml", f"hydra:\n  searchpath: ['file://{tmp_path}/elsewhere']\n")
    assert compose("+experiment=e", name="job").seed == 5


def test_folders_beside_the_config_are_no_groups(compose, write):
    write("job.yaml", "seed: 1\n")
    write("output/old.yaml")
    write("block/notes.txt")
    assert compose("output=r.h5", "+block=1", "layers=${block}", name="job").layers == ["1"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(compose, write, encoding):
    write("job.yaml", "dataset:\r\n  path: café\r\n", encoding)
    assert compose(name="job").dataset.path == "café"


def test_text_pasted_from_a_page(compose, write):
    write("job.yaml", "```yaml\ndataset:\n\xa0\xa0path:\xa0a\xa0b\n```\n")
    assert compose(name="job").dataset.path == "a\xa0b"


def test_a_runs_yaml_runs_as_it_is(sweep, compose, write, monkeypatch):
    monkeypatch.setenv("WHERE", "a${b}")
    overrides = ["hook=forward", "model=lstm", "layers=[1.10,1e3,no,@model]", "dataset.path=${oc.env:WHERE}"]
    overrides += ["+token=${oc.env:HOME}", r"model.kwargs={a:'1e3',b:1e-6,c:'\${x}'}", "output=r.h5", "overwrite=true"]
    [run] = sweep(*overrides)
    assert (run.config.dataset.path, run.config.model.kwargs) == ("a${b}", {"a": "1e3", "b": 1e-6, "c": "${x}"})
    assert "oc.env" not in run.yaml and not {"token", "output", "overwrite"} & yaml.safe_load(run.yaml).keys()
    write("again.yaml", run.yaml)
    assert compose("output=r.h5", name="again") == replace(run.config, overwrite=False)
    changed = compose("model=resnet18", "hook=attention", "dataset=folder", name="again")
    assert (changed.model, list(changed.hook)) == (compose("model=resnet18").model, ["attention"])
    assert (changed.dataset._target_, changed.dataset.path) == (compose("dataset=folder").dataset._target_, "a${b}")


LAUGHS = "a0: &a0 [x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layres: a\n", "Did you mean layers"),
        ("dataset:\n  pth: a\n", "Did you mean dataset.path"),
        ("seed: 1\nseed: 2\n", "line 2: found duplicate key seed"),
        ("model: hf\nmodel:\n  name: a\n", "keys with a dot"),
        ("dataset:\n\tpath: a\n", "spaces, not tabs"),
        ("layers: [@model]\n", "Put quotes around"),
        ("layers: **.attn\n", "Put quotes around"),
        ('dataset:\n  path: "C:\\Users"\n', "single quotes"),
        ("model=resnet18\n", "key: value"),
        ("x: 1.10\nlayers: ${x}\n", "Put quotes around it"),
        ("seed: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("defaults: [job]\n", "includes itself"),
        ("defaults: [gone]\n", "no config gone"),
        pytest.param(LAUGHS, "aliases are expanded", id="aliases"),
        pytest.param("a: &a [*a]\n", "nested more than", id="cycle"),
        pytest.param("a: " + "[" * 5000, "nested more than", id="deep"),
        pytest.param("#" * (2 << 20), "larger than", id="large"),
    ],
)
def test_bad_files_name_the_cause(compose, write, text, message):
    write("job.yaml", text)
    with pytest.raises(BadInput, match=message):
        compose(name="job")


def test_a_missing_file_gets_the_nearest(compose, write):
    write("job.yaml")
    with pytest.raises(BadInput, match=r"Did you mean job\.yaml"):
        compose(name="jbo.yaml")
