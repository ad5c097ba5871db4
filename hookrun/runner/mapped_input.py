"""What an attribution of the input is a map of: the first float argument, or the embeddings of a text's tokens."""

from contextlib import suppress
from functools import partial

from torch import nn

from hookrun.capturing.repairs import Repairs
from hookrun.capturing.taps import Recorder
from hookrun.common.causes import Finding
from hookrun.common.messages import some
from hookrun.common.patterns import ROOT
from hookrun.common.records import Key
from hookrun.diagnosis import Diagnosis
from hookrun.diagnosis.dry import ModelRaised, difference, fill_examples
from hookrun.runner.setup import Setup
from hookrun.tensors.inputs import stripped


def input_layer(setup: Setup) -> str | None:
    return next(iter(_token_tables(setup)), None) if setup.examples[0].is_text else ROOT


def input_key(setup: Setup, diagnosis: Diagnosis) -> Key | None:
    """Where the pass records it."""
    layer = input_layer(setup)
    keys = diagnosis.keys(layer, "input" if layer == ROOT else "activation")
    return next((key for key in keys if diagnosis.tensors[key].is_float), None)


def left_out(setup: Setup) -> list[Finding]:
    """A warning, if a text's tokens are looked up in other tables too."""
    if not setup.examples[0].is_text or len(tables := _token_tables(setup)) < 2:
        return []
    detail = f"The map is of {tables[0]} alone, and the model also looks tokens up in {some(tables[1:])}."
    return [Finding("input_assumed", detail, "Record the gradient of the layer that joins them.")]


def _token_tables(setup: Setup) -> list[str]:
    return setup.once(_find_tables, partial(_find_tables, setup))


def _find_tables(setup: Setup) -> list[str]:
    """The embeddings whose result changes with the tokens. The one that the model declares comes first."""
    layers, dry = setup.layers, setup.dry
    try:
        declared = layers.name_of(layers.model.get_input_embeddings())  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        declared = None
    found = (layers.name_of(module) for module in layers.model.modules() if isinstance(module, nn.Embedding))
    others = (name for name in found if name and declared not in (name, *layers.ancestors(name)))
    tables = [*filter(None, [declared, *others])]
    if len(tables) < 2:
        return tables
    runs = [Recorder({table: ["activation"] for table in tables}, Repairs()) for _ in range(2)]
    for recorder, sample in zip(runs, fill_examples([stripped(dry.examples[0], dry.inputs)]), strict=False):
        with suppress(ModelRaised):
            dry.run([sample], Repairs(), recorder)
    ours, theirs = (recorder.values for recorder in runs)
    changed = {key.layer for key in ours.keys() & theirs.keys() if difference(ours[key].tensor, theirs[key].tensor)}
    return [table for table in tables if table in changed] or tables[:1]
