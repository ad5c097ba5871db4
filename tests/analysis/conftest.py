import numpy as np
import pytest
from store_helpers import chunk, pass_record, run_record, sample_key, write_file

from hookrun.common.records import Column, Key


@pytest.fixture
def stored(tmp_path):
    """`stored("a.h5", {"conv": array}, label=[0, 1])` writes a results file with these activations and columns."""

    def write(name, layers, **columns):
        tensors = {Key(layer, 0, "activation"): values for layer, values in layers.items()}
        for column, values in columns.items():
            if not isinstance(values, Column):
                values = np.asarray(values)
                values = values.astype(object) if values.dtype.kind == "U" else values
            tensors[sample_key(column)] = values
        first = next(iter(tensors.values()))
        count = len(getattr(first, "values", first))
        record = pass_record(count, [run_record(layers={layer: layer for layer in layers})])
        return write_file(tmp_path / name, record, [chunk(range(count), tensors)])

    return write
