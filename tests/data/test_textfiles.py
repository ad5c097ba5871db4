import pytest

from hookrun.common.textfiles import read_text
from hookrun.errors import BadInput


@pytest.mark.parametrize("text", ["a line\n", "café – 5 €\nsecond\n", "Привет\nмир\n", "你好世界\n再见\n"])  # noqa: RUF001
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_endings(tmp_path, text, encoding):
    for newline in ("\n", "\r\n", "\r"):
        (tmp_path / "a.txt").write_bytes(text.replace("\n", newline).encode(encoding))
        assert read_text(tmp_path / "a.txt") == text


@pytest.mark.parametrize(
    "text", ["é", "café", "cafés\n", "€5\n", "¿Qué?\n", "±½°\n", "a\n" * 3000 + "Größe\n"], ids=len
)
def test_windows_1252_is_read_with_a_warning_however_short(tmp_path, caplog, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "a.txt") == text
    assert "so it is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("text", ["", "€5\n", "¿Qué?\n", "a\u200bb\xa0c\n", "x=∑→∞ ≠\n", "# coding: cp1252\né\n"])
def test_utf8_is_read_as_such_however_odd(tmp_path, caplog, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert (read_text(tmp_path / "a.txt"), caplog.text) == (text, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n、b\n".encode("shift_jis") + b"\n", "not valid UTF-8, UTF-16 or Windows-1252"),
        ("a\nb".encode("utf-16")[:-1], "not plain text"),
        ("The café is open.\0\nIt is.\n".encode(), "line 1 holds a NUL"),
        ("The café is open.\0\nIt is..\n".encode(), "line 1 holds a NUL"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0", "not plain text"),
        (b"a" * 101, "limit of 100 bytes"),
    ],
)
def test_what_would_be_garbled_is_refused(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_text(tmp_path / "a.txt", max_bytes=100)
