"""The pictures of a results file's samples, read from the dataset again."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from hookrun.common.schema import Config
from hookrun.data import open_samples
from hookrun.errors import BadInput, UnreadableSample
from hookrun.job.fingerprint import stored_positions, with_its_weights
from hookrun.models import build_model
from hookrun.store import RunResults


def read_pictures(config: Config, stored: RunResults, rows: Sequence[int]) -> dict[int, NDArray[Any]]:
    """By row, as the model saw them. One that has changed or gone is left out."""
    config = with_its_weights(config, stored)
    model = build_model(config)  # which knows the preprocessing
    samples, positions, pictures = open_samples(config, model, None), stored_positions(stored), {}
    if model.picture is None:
        raise BadInput("The model's inputs are not known to be pictures.")
    for row in rows:
        with suppress(UnreadableSample, IndexError):
            sample = samples.load(positions[row])
            if sample.picture is None or sample.over_time:
                raise BadInput("The samples are not single pictures.")
            if sample.digest == stored.samples.digest[row]:
                pictures[row] = model.picture(sample.picture.float()).numpy()
    return pictures
