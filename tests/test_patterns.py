import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hookrun.capturing.layers import Layers
from hookrun.common.patterns import match_names
from hookrun.errors import BadInput


def block():
    return nn.ModuleDict(
        {"norm": nn.LayerNorm(2), "attn": nn.ModuleDict({"drop": nn.Dropout(), "qkv": nn.Linear(2, 2)})}
    )


@pytest.fixture(scope="module")
def layers():
    return Layers(nn.ModuleDict({"stem": nn.Conv2d(1, 1, 1), "blocks": nn.Sequential(*(block() for _ in range(12)))}))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("blocks.11.attn", ["blocks.11.attn"]),
        ("blocks.-1.norm", ["blocks.11.norm"]),
        ("blocks.-12", ["blocks.0"]),
        ("blocks.9-11.attn", ["blocks.9.attn", "blocks.10.attn", "blocks.11.attn"]),
        ("blocks.-2--1", ["blocks.10", "blocks.11"]),
        ("blocks.1*.attn", ["blocks.1.attn", "blocks.10.attn", "blocks.11.attn"]),
        ("*", ["stem", "blocks"]),
        ("**.drop", [f"blocks.{index}.attn.drop" for index in range(12)]),
        ("**.stem", ["stem"]),
        ("blocks.3.**", ["blocks.3.norm", "blocks.3.attn", "blocks.3.attn.drop", "blocks.3.attn.qkv"]),
        ("blocks.3.**kv", ["blocks.3.attn.qkv"]),
        ("type:Conv2d", ["stem"]),
        (r"re:blocks\.(2|10)", ["blocks.2", "blocks.10"]),
        ("@model", ["@model"]),
    ],
)
def test_patterns(layers, pattern, expected):
    assert list(layers.select([pattern])) == expected


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("blocks.11.atn", "blocks.11.attn"),
        ("blocks.12", "blocks.1"),
        ("blocks.-13", "blocks."),
        ("*.drop", "nearest"),
        ("re:attn", "nearest"),
        ("re:(", "not a regular expression"),
        ("type:Conv2D", "Conv2d"),
    ],
)
def test_no_match_names_the_nearest(layers, pattern, hint):
    with pytest.raises(BadInput, match=hint):
        layers.select([pattern])


def test_a_module_with_two_names_is_stored_under_the_one_typed():
    shared = nn.ReLU()
    assert Layers(nn.ModuleDict({"first": shared, "second": shared})).select(["second"]) == {"second": "first"}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 30), st.integers(-30, 29), st.integers(-30, 29))
def test_a_range_is_a_python_slice_with_its_end(count, first, last):
    names = [f"a.{index}" for index in range(count)]
    expected = names[first : last + 1 or None] if min(first, last) >= -count else []
    assert match_names(f"a.{first}-{last}", names) == expected
