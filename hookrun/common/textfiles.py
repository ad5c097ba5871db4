"""Text files, read as people save them."""

import math
import os
from pathlib import Path

from charset_normalizer import from_bytes

from hookrun.common.messages import did_you_mean, log
from hookrun.errors import BadInput

MAX_BYTES = 256 * 2**20
MAX_LINE_LENGTH = 1_000_000
MAX_LINES = 10_000_000
ARROW_SUFFIXES = (".parquet", ".pq", ".arrow", ".feather", ".ipc")  # the tables that pyarrow reads
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".json", ".xlsx", ".xls", ".ods", *ARROW_SUFFIXES)

_AS_PARQUET = "Save it as Parquet, which is read a few rows at a time and has no limit, or split it."
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]  # the last two with a byte-order mark
_UNMARKED_UTF16 = ["utf_16_le", "utf_16_be"]  # held to files with a zero byte, since almost any bytes decode as these


def existing_path(typed: str | os.PathLike[str], key: str) -> Path:
    """The path that the user gave for `key`, or an error with the nearest names beside its first missing part."""
    path = Path(os.path.expanduser(typed))
    if os.path.exists(path):
        return path
    missing = next((part for part in (path, *path.parents) if os.path.isdir(part.parent)), path)
    try:
        siblings = os.listdir(missing.parent)[:10_000]
    except OSError:
        siblings = []
    hint = did_you_mean(missing.name, set(siblings) - {missing.name})
    if not hint and not path.is_absolute():
        hint = f" Relative paths start at {Path.cwd()}."
    raise BadInput(f"{key}: {path} does not exist.{hint}")


def read_text(path: str | os.PathLike[str], *, max_bytes: int = MAX_BYTES) -> str:
    """The file's text, without a byte-order mark and with `\\n` for every line ending."""
    try:
        with open(path, "rb") as file:
            # A pipe or a device has no size, so the read is bounded too.
            too_large = os.fstat(file.fileno()).st_size > max_bytes or len(data := file.read(max_bytes + 1)) > max_bytes
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from error
    if too_large:
        way_on = f" {_AS_PARQUET}" if max_bytes == MAX_BYTES else ""
        raise BadInput(f"{path} is larger than the limit of {max_bytes:,} bytes for such a file.{way_on}")
    text = _decode(data, path)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadInput(f"{path} is not plain text: line {line} holds a NUL byte. Save it as text in UTF-8.")
    # Files that were joined keep their marks, and DOS tools end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff").rstrip("\x1a")


def read_lines(path: str | os.PathLike[str]) -> list[str]:
    """The file's lines, without their endings."""
    _check_extent(path)
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise _too_long(path, number)
    return lines


def _check_extent(path: str | os.PathLike[str]) -> None:
    """Refuse an endless line, or endless lines, before the file is held in memory."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK) or os.path.getsize(path) > MAX_BYTES:
        return  # a pipe can be read only once, and `read_text` reports the rest
    block_size, count = 4 * MAX_LINE_LENGTH + 4, 0  # no encoding takes more than four bytes a character
    with open(path, "rb") as file:
        while block := file.read(block_size):
            endings = max(block.count(b"\n"), block.count(b"\r"))
            if len(block) == block_size and not endings:
                raise _too_long(path, count + 1)
            if (count := count + endings) > MAX_LINES:
                raise BadInput(f"{path} has more than the limit of {MAX_LINES:,} lines. {_AS_PARQUET}")


def _too_long(path: object, line: int) -> BadInput:
    return BadInput(
        f"{path}, line {line} has more than the limit of {MAX_LINE_LENGTH:,} characters. Put one sample on each line."
    )


def _decode(data: bytes, path: object) -> str:
    has_zero = b"\0" in data
    encodings = _ENCODINGS + _UNMARKED_UTF16 if has_zero else _ENCODINGS
    # No threshold: a table or a short line need not look like prose. For the same reason, valid UTF-8 goes first.
    readings = from_bytes(data, cp_isolation=encodings, threshold=math.inf, preemptive_behaviour=False)
    reading = min(readings, key=lambda found: has_zero or found.encoding != "utf_8", default=None)
    if reading is None:
        raise BadInput(f"{path} is not valid UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8.")
    if reading.encoding != "utf_8" and not reading.bom and "\0" not in str(reading):
        name = "Windows-1252" if reading.encoding == "cp1252" else "UTF-16"
        log.warning("%s is not UTF-8, so it is read as %s. If that garbles it, save it as UTF-8.", path, name)
    return str(reading)
