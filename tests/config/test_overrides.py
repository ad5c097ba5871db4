import re
from pathlib import Path

import pytest

from hookrun.config.overrides import parse_argument
from hookrun.errors import BadInput

PATTERNS = [
    *("blocks.11.attn", "0.10", "1.10", "010", "1e3", "1_0", "true", "blocks.-1.norm1", "blocks.0-3.attn"),
    *("blocks.*.attn", "**.attn_drop", "type:Conv2d", "@model", "tête.0", "a/b"),
    *(r"re:blocks\.\d{1,2}\.(attn|mlp)", r"re:layer[1,3]\.[0-9]+", r"re:a\[0\]", "re:x[(]", "re:(?!head).*$"),
]
PATHS = ["a=b", "photos (2024)", "a,b", "café", "it's", "[old] data", "x~y", "glob(a)", "1.10", "a:b", "{x}", "'a"]


def value(text):
    [setting] = parse_argument(text).settings
    return setting.value


@pytest.mark.parametrize("pattern", PATTERNS)
def test_layer_patterns_are_read_as_typed(pattern):
    assert value(f"layers={pattern}") == value(f"layers='{pattern}'") == pattern
    assert value(f"layers=[{pattern}]") == [pattern]
    assert value(f'layers=[a, {pattern} ,"{pattern}"]') == ["a", pattern, pattern]
    assert [setting.value for setting in parse_argument(f"layers={pattern},[b,{pattern}]").settings] == [
        pattern,
        ["b", pattern],
    ]


@pytest.mark.parametrize("name", PATHS)
def test_paths_are_read_as_typed(name):
    Path(name).mkdir()
    Path(name, "f.py").touch()
    assert value(f"dataset.path={name}") == value(f'dataset.path="{name}"') == name
    assert value(f"output={name}/r.h5") == f"{name}/r.h5"
    assert value(f"target={name}/f.py:fn") == f"{name}/f.py:fn"


def test_defaults(compose):
    config = compose()
    assert config.model.name == "deit_tiny_patch16_224.fb_in1k"
    assert config.hook == {"tensor": ["activation", "gradient"]}
    assert (config.layers, config.attribution, config.metrics, config.axes, config.dtype) == ([], [], [], [], "float32")
    assert re.fullmatch(r"outputs/\d{4}-\d\d-\d\d/\d\d-\d\d-\d\d/results\.h5", config.output)


def test_the_default_output_is_in_hydras_folder(compose):
    assert compose("hydra.run.dir=out/${seed}").output == "out/0/results.h5"


def test_values_are_normalised(compose):
    config = compose(
        *("layers=1.10", "modes.eval=no", "modes.no_grad=on", "target=3", "batch_size='8'", "precision=float64"),
        *("attribution=gradcam", "dataset.path=~/x", "dataset.classes=[été,1]", "model.pretrained=False"),
    )
    assert (config.layers, config.target, config.batch_size, config.dtype) == (["1.10"], 3, 8, "float64")
    assert config.modes.eval is False and config.modes.no_grad is True and config.model.pretrained is False
    assert (config.attribution, config.dataset.classes) == (["gradcam"], ["été", "1"])
    assert config.dataset.path == str(Path.home() / "x")


def test_hooks_merge(compose):
    assert compose("hook=[forward,attention]").hook == {
        "forward": ["activation"],
        "attention": ["attention", "attention_gradient"],
    }
    assert compose("hook=backward").hook == compose("hook=full_backward").hook
    assert compose("hook=none").hook == {}


@pytest.mark.parametrize("name", ["convnext_tiny", "resnet18.tv_in1k", "hf-hub:timm/resnet18.a1_in1k"])
def test_any_other_model_is_timms(compose, name):
    assert compose(f"model={name}").model == compose("model=timm", f"model.name={name}").model


@pytest.mark.parametrize("plus", ["", "+", "++"])
def test_open_keys_take_a_plus_or_none(compose, plus):
    config = compose(
        *(f"{plus}model.kwargs.depth=2", f"{plus}dataset.kwargs.where=/é=1", f"{plus}hook=forward"),
        f"{plus}attribution_options.smoothgrad.samples=4",
    )
    assert (config.model.kwargs, config.dataset.kwargs) == ({"depth": 2}, {"where": "/é=1"})
    assert (config.attribution_options, list(config.hook)) == ({"smoothgrad": {"samples": 4}}, ["forward"])


def test_variables_and_resolvers(compose):
    config = compose("+block=3", "layers=[blocks.${block}.attn]", "output=${hydra:runtime.choices.model}_${seed}.h5")
    assert (config.layers, config.output) == (["blocks.3.attn"], "deit_tiny_0.h5")


def test_a_variable_that_nothing_reads_is_pointed_out(compose, caplog):
    compose("+layres=3")
    assert "Did you mean layers?" in caplog.text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("layres=a", "Did you mean layers?"),
        ("+modes.fastpath=false", "Did you mean modes.fast_path?"),
        ("mode.eval=false", "Did you mean modes.eval?"),
        ("limit=3", "Did you mean dataset.limit?"),
        ("hook=froward", "Did you mean forward?"),
        ("dataset=fodler", "Did you mean folder?"),
        ("dataset=/some/photos", "dataset.path=/some/photos"),
        ("attribution=[gradcma]", "Did you mean gradcam?"),
        ("attribution_options.smothgrad.n=1", "Did you mean smoothgrad?"),
        ("target=lgit(3)", "Did you mean logit?"),
        ("target=mine.py", "file.py:function"),
        ("batch_size=0", "1 or more"),
        ("batch_size=true", "whole number"),
        ("seed=1.5", "whole number"),
        ("device=gpu", "cuda:N"),
        ("preprocess.std=[1,0,1]", "above zero"),
        ("preprocess=3", "is a section"),
        ("axes=[chanel]", "Did you mean channel?"),
        ("metrics=deletion", "attribution=[gradcam]"),
        ("shard=0", "needs output="),
        ("shard=1", "needs shards=2"),
        ("output=.", "not a folder"),
        ("layers=${nothing}", "Cannot resolve layers"),
        ("layers=???", "Cannot resolve layers"),
        ("layers=[a,", "not closed"),
        ("metrics=[a,", "Cannot read metrics="),
        ("shwo", "Did you mean show?"),
        ("exprot", "Did you mean export?"),
        ("job.yaml", "--config-name job.yaml"),
        ("+experiment=nothing", "no experiment 'nothing'|no config experiment/nothing"),
        ("hydra.nothing=1", "hydra.nothing"),
    ],
)
def test_bad_input_names_the_fix(compose, override, message):
    with pytest.raises(BadInput, match="|".join(map(re.escape, message.split("|")))):
        compose(override)


def test_all_faults_come_at_once(compose):
    with pytest.raises(BadInput, match=r"(?s)3 faults.*modes\.eval.*reduce.*sede"):
        compose("sede=1", "reduce=men", "modes.eval=maybe")
