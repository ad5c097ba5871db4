"""Text files, read as people save them."""

import codecs
import os
import re
from pathlib import Path

from hookrun.common.messages import did_you_mean, log
from hookrun.errors import BadInput

MAX_BYTES = 256 * 2**20
MAX_LINE_LENGTH = 1_000_000
MAX_LINES = 10_000_000

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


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
        raise BadInput(f"{path} is larger than the limit of {max_bytes:,} bytes for such a file.")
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
                raise BadInput(f"{path} has more than the limit of {MAX_LINES:,} lines. Split it.")


def _too_long(path: object, line: int) -> BadInput:
    return BadInput(
        f"{path}, line {line} has more than the limit of {MAX_LINE_LENGTH:,} characters. Put one sample on each line."
    )


def _decode(data: bytes, path: object) -> str:
    declared = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    try:
        return data.decode(declared or "utf-8")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(declared or "utf-8", "replace").count("\n") + 1
    if b"\0" in data and not declared:
        return data.decode("latin-1")  # to be refused for its NUL
    # Valid UTF-8 beside the bad byte means a damaged or mixed file, which Windows-1252 would garble.
    if declared or not data.decode("utf-8", "ignore").isascii():
        raise BadInput(f"{path}, line {line} is not valid {(declared or 'utf-8').upper()}. Save the file as UTF-8.")
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise BadInput(f"{path}, line {line} is neither UTF-8 nor Windows-1252. Save the file as UTF-8.") from None
    log.warning("%s is not UTF-8 (line %d), so it is read as Windows-1252.", path, line)
    return text


def _unmarked_utf16(data: bytes) -> str | None:
    """UTF-16 gives itself away by the zero bytes of its ASCII characters, which all fall on one side."""
    start = data[:8192]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) <= 4 * min(even, odd):
        return None
    # Few zeros mean another alphabet, or else UTF-8 with a stray NUL, which reads as text without it.
    as_utf8 = start.decode("utf-8", "replace")[:-1]
    if max(even, odd) < len(start) / 8 and not re.search("[\x01-\x08\ufffd]", as_utf8):
        return None
    return "utf-16-be" if even > odd else "utf-16-le"
