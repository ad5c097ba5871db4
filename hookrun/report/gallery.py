"""The first samples of a run, as the page shows them: a picture or tokens, and a caption."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from hookrun.report.text import printable
from hookrun.store import RunResults

MOST_SAMPLES = 16
_MOST_CHARACTERS = 200
_LONGEST_SIDE = 224
_TARGETS = {"predicted": "the prediction", "label": "the label", "loss": "the loss", "sum": "the output's sum"}


def sample_count(run: RunResults) -> int:
    return len(run.samples["id"]) if "id" in run.samples else 0


def first_samples(run: RunResults) -> list[dict[str, Any]]:
    return [_sample(run, index) for index in range(min(MOST_SAMPLES, sample_count(run)))]


def _sample(run: RunResults, index: int) -> dict[str, Any]:
    sample: dict[str, Any] = {"id": _short(run.samples["id"][index])}
    for column, names in (("label", "class_names"), ("prediction", "output_names")):
        if column in run.samples and run.samples[column].ndim == 1:
            sample[column] = _class_name(run, names, run.samples[column][index])
    if (
        "label" in sample
        and "prediction" in sample
        and "class_names" not in run.samples
        and "output_names" in run.samples
    ):
        sample["prediction"] += f" (class {run.samples['prediction'][index]})"  # to be compared with the label
    if "predicted_token" in run.samples:
        sample["prediction"] = f"“{_short(run.samples['predicted_token'][index])}”"
    if "image" in run.previews and index < len(run.previews["image"]):
        sample["picture"] = _data_url(run.previews["image"].row(index))
    if "tokens" in run.samples:
        sample["tokens"] = [_short(token) for token in run.samples["tokens"].row(index)]
    return sample


def target_name(run: RunResults) -> str:
    """What the run's gradients are of, in a few words."""
    if "target" in run.provenance.get("supplied", ()):
        return "your own function"
    target = run.provenance.get("job", {}).get("config", {}).get("target", "")
    if isinstance(target, int):
        return _class_name(run, "output_names", np.int64(target))
    return _TARGETS.get(target) or _short(target)


def _short(text: object) -> str:
    shown = printable(text)
    return shown if len(shown) <= _MOST_CHARACTERS else shown[:_MOST_CHARACTERS] + "…"


def _class_name(run: RunResults, names: str, value: Any) -> str:
    is_index = isinstance(value, np.integer)
    if is_index and names in run.samples and 0 <= value < len(run.samples[names]):
        return _short(run.samples[names][value])
    return f"class {value}" if is_index else f"{value:.4g}" if isinstance(value, np.floating) else _short(value)


def _data_url(pixels: Any) -> str:
    picture = Image.fromarray(np.moveaxis(np.asarray(pixels, np.uint8), 0, -1))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
