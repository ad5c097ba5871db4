"""The usual names of columns and keys, the most usual first."""

import re
from collections.abc import Iterable, Sequence

from hookrun.common.messages import did_you_mean, some
from hookrun.errors import BadInput
from hookrun.models.caveats import warn

PATHS = (
    *("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagefilename", "imagename"),
    *("image", "img", "picture", "photo", "fname", "paths", "files", "filenames", "images"),
    *("audio", "audiopath", "audiofile", "wav", "sound", "clip", "video", "videopath", "volume"),
)
TEXTS = ("text", "prompt", "sentence", "review", "question", "content", "input", "texts", "prompts", "sentences")
CAPTIONS = ("caption", "captions", *TEXTS, "description")  # of a picture
CHATS = ("messages", "conversation", "conversations", "chat")
ARRAY_INPUTS = ("x", "input", "inputs", "inputids", "data", "image", "images", "img", "pixelvalues", "features", *TEXTS)
LABELS = (
    *("label", "labels", "class", "target", "targets", "y", "labelid", "classid", "classidx", "classindex"),
    *("classname", "labelname", "classlabel", "category"),
)
IDS = ("id", "ids", "sampleid", "sampleids")
KEYS = ("input_column", "label_column", "classes")  # of `dataset`, for whatever has columns
NONE = "none"  # dataset.label_column=none: there are no labels


def simplify(name: object) -> str:
    """`File Name`, ` file_name ` and `FILENAME` are one name."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def find(names: Iterable[str], usual: Sequence[str], chosen: str | None, key: str, source: object) -> str | None:
    """The one of `names` that the user has `chosen` with `key`, or else the one with the most `usual` name."""
    names = list(names)
    if chosen is None:
        found = sorted((name for name in names if simplify(name) in usual), key=lambda n: usual.index(simplify(n)))
    elif chosen in names:
        found = [name for name in names if name == chosen]
    elif key == "dataset.label_column" and chosen.lower() == NONE:
        return None
    elif not (found := [name for name in names if simplify(name) == simplify(chosen)]):
        raise BadInput(f"{key}: {source} has no {chosen!r}.{did_you_mean(chosen, names)} It has {listed(names)}.")
    if len(found) > 1 and simplify(found[0]) == simplify(found[1]):
        raise BadInput(f"{source} has both {found[0]!r} and {found[1]!r}. Rename one, or choose with {key}=.")
    if len(found) > 1:
        cause = "labels_assumed" if key == "dataset.label_column" else "input_assumed"
        warn(cause, f"{source}: using {found[0]!r}, not {listed(found[1:])}.", f"{key}= chooses.")
    return found[0] if found else None


def find_ids(names: Iterable[str]) -> str | None:
    return next((name for name in names if simplify(name) in IDS), None)


def listed(names: Iterable[str]) -> str:
    return some((repr(name[:40]) for name in names if name), 12)
