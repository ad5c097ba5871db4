"""Tokens as people read them: ` the` for GPT-2's `Ġthe`, and whole characters where a tokenizer splits their bytes."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

# A byte-level vocabulary spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + number): byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_CONTINUING = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that start no character


class Spelling:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, str | bytes] = {}

    def tokens(self, ids: Sequence[int]) -> list[str]:
        """A character belongs to the token that starts it, so one that only continues a character is empty."""
        pieces = [self._known.get(token) or self._learn(token) for token in ids]
        return [
            piece if isinstance(piece, str) else _completed(piece, pieces[at + 1 : at + 4])
            for at, piece in enumerate(pieces)
        ]

    def locate(self, ids: Sequence[int], text: str) -> list[tuple[int, int]]:
        """Each token's characters in `text`, where the tokenizer does not say. One that is not there covers none."""
        offsets, start, end = [], 0, 0
        for token in self.tokens(ids):
            if token:
                spellings = (token, token.removeprefix("##").strip() or token)
                found = re.compile(rf"\s*?({'|'.join(map(re.escape, spellings))})", re.IGNORECASE).match(text, end)
                start, end = found.span(1) if found else (end, end)
            offsets.append((start, end))
        return offsets

    def _learn(self, token_id: int) -> str | bytes:
        """Text, or the bytes of a token that holds part of a character."""
        token = self._tokenizer.convert_ids_to_tokens([token_id])[0] or ""
        piece: str | bytes = token.replace("▁", " ")
        if token and not token.startswith("▁"):
            text = self._tokenizer.convert_tokens_to_string([token])
            piece = text if text and "\0" not in text else token
            if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", token):
                piece = bytes.fromhex(token[3:5])
            elif "\ufffd" in text and set(token) <= _BYTES.keys():
                piece = bytes(_BYTES[character] for character in token)
        self._known[token_id] = piece
        return piece


def _completed(piece: bytes, following: Sequence[str | bytes]) -> str:
    own = piece.lstrip(_CONTINUING)
    later = b"".join(each if isinstance(each, bytes) else b" " for each in following)
    return (own + bytes(takewhile(_CONTINUING.__contains__, later))).decode(errors="replace") if own else ""
