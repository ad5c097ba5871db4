import re

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl

from hookrun.config import composer
from hookrun.errors import BadInput


def test_the_grid_is_in_hydras_order(sweep):
    runs = sweep("model=lstm,resnet18", "reduce=mean", "strict=true,no")
    assert [run.index for run in runs] == [0, 1, 2, 3]
    assert [run.overrides for run in runs[1:3]] == [
        ("model=lstm", "reduce=mean", "strict=no"),
        ("model=resnet18", "reduce=mean", "strict=true"),
    ]
    assert len({run.config.output for run in runs}) == 1


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("seed=range(1,6,2)", "seed", [1, 3, 5]),
        ("seed=choice(4,2)", "seed", [4, 2]),
        ("seed=sort(3,1,2,reverse=true)", "seed", [3, 2, 1]),
        ("seed=tag(a,int(choice('1','2')))", "seed", [1, 2]),
        ("layers=[0.10,a],1.10", "layers", [["0.10", "a"], ["1.10"]]),
        ("layers=choice(0.10,re:a{1,2})", "layers", [["0.10"], ["re:a{1,2}"]]),
        ("layers=range(2)", "layers", [["0"], ["1"]]),
        ("target=predicted,3,f.py:fn", "target", ["predicted", 3, "f.py:fn"]),
        ("attribution=[gradcam,saliency],rollout", "attribution", [["gradcam", "saliency"], ["rollout"]]),
        ("hook=glob(forward*,exclude=*pre)", "hook", [{"forward": ["activation"]}]),
        ("hook=glob(forw*)", "hook", [{"forward": ["activation"]}, {"forward_pre": ["input"]}]),
    ],
)
def test_grid_syntax(sweep, override, key, expected):
    assert [getattr(run.config, key) for run in sweep(override)] == expected


def test_a_shuffle_is_the_same_each_time(sweep):
    first, second = ([run.config.seed for run in sweep("seed=shuffle(range(9))")] for _ in range(2))
    assert first == second != sorted(first) == list(range(9))


def test_paths_sweep_where_the_disk_says_so(sweep, write):
    write("a"), write("b (1)"), write("c,d")
    assert [run.config.dataset.path for run in sweep("dataset.path=a,b (1),'c,d'")] == ["a", "b (1)", "c,d"]
    assert [run.config.dataset.path for run in sweep("dataset.path=c,d")] == ["c,d"]


def test_a_sweep_from_yaml(sweep, write):
    params = "      layers: 0.10,0.11\n      seed: range(5)\n      model: lstm,resnet18\n"
    write("job.yaml", f"hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n{params}")
    runs = sweep("seed=7", name="job", multirun=None)
    assert [(run.config.layers, run.config.seed) for run in runs] == [(["0.10"], 7)] * 2 + [(["0.11"], 7)] * 2
    assert len(sweep(name="job", multirun=False)) == 1


def test_hydra_composes_once_for_each_choice_of_groups(sweep, monkeypatch):
    composer._built_in.cache_clear()
    calls, load = [], ConfigLoaderImpl.load_configuration
    monkeypatch.setattr(ConfigLoaderImpl, "load_configuration", lambda *given: calls.append(1) or load(*given))
    runs = sweep("+block=range(250)", "layers=[blocks.${block}.attn]", "hook=forward,tensor")
    assert (len(runs), len(calls), runs[-1].config.layers) == (500, 2, ["blocks.249.attn"])


def test_a_glob_gives_a_run_for_each_layer_of_each_model(sweep):
    small = ("model.pretrained=false", "model=transformer_encoder", "model.kwargs.num_layers=2,3")
    runs = sweep(*small, "layers=glob(encoder.layers.*,exclude=encoder.layers.0)", "seed=0,1")
    found = [(run.config.model.kwargs["num_layers"], *run.config.layers, run.config.seed) for run in runs]
    assert found == [
        (depth, f"encoder.layers.{layer}", seed) for depth in (2, 3) for layer in range(1, depth) for seed in (0, 1)
    ]
    assert "layers=encoder.layers.1" in runs[0].overrides


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=range(1000000000000)"], "10,000 runs"),
        (["seed=shuffle(range(1000000000000))"], "10,000 runs"),
        (["seed=range(1000)", "batch_size=range(1,1000)"], "10,000 runs"),
        (["seed=range(0)"], "nothing to run"),
        (["seed=range(0,3,0)"], "step of zero"),
        (["seed=interval(0,1)"], "no grid"),
        (["seed=glob(*)"], "List the values"),
        (["hook=glob(z*)"], "matches none"),
        (["output=a.h5,b.h5"], "cannot be swept"),
        (["shards=1,2"], "cannot be swept"),
        (["output=r${seed}.h5", "seed=0,1"], "same for every run"),
        (["hydra/launcher=basic,joblib"], "cannot be swept"),
        (["seed=1", "reduce=mean,men"], "In the run with reduce=men: "),
    ],
)
def test_bad_sweeps(sweep, overrides, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        sweep(*overrides)


@pytest.mark.parametrize("override", ["layers=a,b", "seed=range(3)", "layers=glob(a*)", "model=lstm,resnet18"])
def test_a_sweep_needs_the_flag(compose, override):
    with pytest.raises(BadInput, match="Add -m"):
        compose(override)
