"""From a text, a chat or a list of ids to a model's tokens, with the characters that each one covers."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hookrun.common.schema import Config
from hookrun.data.spelling import Spelling
from hookrun.errors import BadInput, explain
from hookrun.models.loaded import LoadedModel

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
Messages = list[dict[str, Any]]


class Unusable(Exception):
    """What is wrong with a row, as the end of a sentence that starts with its place."""


class Prompt(NamedTuple):
    """A row's input. A mapping holds `input_ids`, and the table's other columns of `PER_TOKEN`."""

    content: str | Messages | Mapping[str, list[int]]
    pair: str | None = None
    decoder: str | None = None


@dataclass
class Encoded:
    """One sample's tokens. Each list but the decoder's has an entry a token."""

    inputs: dict[str, list[int]]
    text: str
    offsets: list[tuple[int, int]]
    words: list[int | None]  # the tokenizer's own grouping; None for a token that it added
    response_start: int | None = None
    decoder: dict[str, list[int]] = field(default_factory=dict)  # `decoder_input_ids` and its mask
    decoder_labels: list[int] | None = None  # what each of the decoder's positions should predict

    def __len__(self) -> int:
        return len(self.inputs["input_ids"])

    def only(self, kept: Sequence[int]) -> "Encoded":
        """The tokens at these positions."""
        start = self.response_start
        before = len(kept) if start is None else sum(position < start for position in kept)
        return replace(
            self,
            inputs={name: [values[position] for position in kept] for name, values in self.inputs.items()},
            offsets=[self.offsets[position] for position in kept],
            words=[self.words[position] for position in kept],
            response_start=before if before < len(kept) else None,
        )


class TextEncoder:
    """The model's tokenizer, under `dataset.chat` and `dataset.max_length`. Any thread may use it."""

    def __init__(self, config: Config, loaded: LoadedModel) -> None:
        self._name, self._spec, self.tokenizer = loaded.name, loaded.input_spec, loaded.input_spec.tokenizer
        self._chat, self._cut = config.dataset.chat, config.dataset.max_length
        self.has_template = bool(getattr(self.tokenizer, "chat_template", None))
        self._generates = bool(config.generate.max_new_tokens)
        self.spelling = Spelling(self.tokenizer)
        self._lock = threading.Lock()  # a tokenizer keeps each call's truncation as its state

    def encode(self, prompt: Prompt) -> Encoded:
        """Raises `Unusable`."""
        if isinstance(prompt.content, Mapping):
            encoded = self.from_ids({name: values[: self._cut] for name, values in self._ids(prompt.content).items()})
        else:
            text, response_at = self._text(prompt.content)
            encoded = self._from_text(text, prompt.pair, not self._is_chat(prompt.content), self._cut)
            if response_at is not None:
                later = (position for position, (_, end) in enumerate(encoded.offsets) if end > response_at)
                encoded.response_start = next(later, None)
        if prompt.decoder is not None:
            labels = encoded.decoder_labels = self._decoder_labels([prompt.decoder])[0]
            assert self._spec.shift_right is not None
            shifted = self._spec.shift_right(torch.tensor([labels]))[0].tolist()
            encoded.decoder = {"decoder_input_ids": shifted, "decoder_attention_mask": [1] * len(shifted)}
        return encoded

    def count(self, prompts: Sequence[Prompt]) -> list[tuple[int, int]]:
        """How many tokens each prompt has, and its decoder's text: far quicker than encoding them one by one."""
        first = prompts[0]
        if not all(isinstance(prompt.content, str) for prompt in prompts) or self._chat is True:
            return [(len(each), len(each.decoder_labels or ())) for each in map(self.encode, prompts)]
        texts = [_valid(str(prompt.content)) for prompt in prompts]
        pairs = None if first.pair is None else [_valid(prompt.pair or "") for prompt in prompts]
        ids = self._call(texts, pairs, cut=self._cut, return_attention_mask=False)["input_ids"]
        labels = [[]] * len(ids) if first.decoder is None else self._decoder_labels([p.decoder or "" for p in prompts])
        return [(len(own), len(other)) for own, other in zip(ids, labels, strict=True)]

    def from_ids(self, inputs: dict[str, list[int]]) -> Encoded:
        """Their text is what the tokenizer decodes them to."""
        ids = inputs["input_ids"]
        inputs = {"attention_mask": [1] * len(ids)} | inputs
        if self.tokenizer is None:
            return Encoded(inputs, "", [(0, 0)] * len(ids), [None] * len(ids))
        with self._lock:
            text = self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        again = self._from_text(text, None, False, None)
        if again.inputs["input_ids"] == ids:
            return replace(again, inputs=inputs)
        return Encoded(inputs, text, self.spelling.locate(ids, text), [0] * len(ids))

    def decode(self, ids: Sequence[int]) -> str:
        """As people read it: without the tokenizer's own tokens."""
        with self._lock:
            return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def added_tokens(self) -> tuple[int, int]:
        """How many tokens the tokenizer puts before a plain text, and after it."""
        added = self._call("a", cut=None, return_special_tokens_mask=True)["special_tokens_mask"]
        return added.index(0), added[::-1].index(0)

    def is_plain(self, content: object) -> bool:
        """Whether the tokenizer puts its own tokens around it."""
        return not isinstance(content, Mapping) and not self._is_chat(content)

    def _is_chat(self, content: object) -> bool:
        return self._chat is True or (self._chat == "auto" and not isinstance(content, str))

    def _call(self, *texts: Any, cut: int | None, **options: Any) -> Any:
        with self._lock:
            try:
                return self.tokenizer(*texts, truncation=cut is not None, max_length=cut, verbose=False, **options)
            except Exception as error:
                raise Unusable(f"cannot be tokenised: {explain(error)}") from error

    def _from_text(self, text: str, pair: str | None, add_tokens: bool, cut: int | None) -> Encoded:
        texts = [_valid(each) for each in (text, pair) if each is not None]
        is_fast = getattr(self.tokenizer, "is_fast", False)
        made = self._call(*texts, cut=cut, add_special_tokens=add_tokens, return_offsets_mapping=is_fast)
        inputs, whole = {name: made[name] for name in made if name != "offset_mapping"}, "\n".join(texts)
        if not is_fast:
            return Encoded(inputs, whole, self.spelling.locate(made["input_ids"], whole), [0] * len(made["input_ids"]))
        offsets = made["offset_mapping"]
        if pair is not None:
            shifts = (len(text) + 1 if part == 1 else 0 for part in made.sequence_ids())
            offsets = [(start + shift, end + shift) for (start, end), shift in zip(offsets, shifts, strict=True)]
        return Encoded(inputs, whole, offsets, made.word_ids())

    def _decoder_labels(self, texts: list[str]) -> list[list[int]]:
        return list(self._call(text_target=[_valid(text) for text in texts], cut=self._cut)["input_ids"])

    def _ids(self, given: Mapping[str, list[int]]) -> dict[str, list[int]]:
        """Without the padding that the row was saved with."""
        ids, size = given["input_ids"], self._spec.vocabulary
        for name, values in given.items():
            if not isinstance(values, list) or len(values) != len(ids) or any(type(v) is not int for v in values):
                raise Unusable(f"has no list of whole numbers, one for each token, under {name!r}")
        real = given.get("attention_mask") or [1] * len(ids)
        kept = {name: [v for v, flag in zip(values, real, strict=True) if flag] for name, values in given.items()}
        for token in kept["input_ids"]:
            if token < 0 or (size is not None and token >= size):
                raise Unusable(f"has the token id {token}, which is not in the vocabulary of {self._name}")
        return kept

    def _text(self, content: str | Messages) -> tuple[str, int | None]:
        """The text that is tokenised, and the character at which a closing turn of the assistant's starts."""
        if isinstance(content, str) and self._chat is not True:
            return content, None
        turns = [{"role": "user", "content": content}] if isinstance(content, str) else _checked(content)
        is_answered = turns[-1]["role"] == "assistant"
        if is_answered and self._generates:
            raise Unusable("ends with a turn of the assistant's, so it leaves nothing to generate")
        if self._chat is False:
            text = "\n".join(_said(turn) for turn in turns)
            return text, len(text) - len(_said(turns[-1])) if is_answered else None
        if not self.has_template:
            raise BadInput(
                f"The tokenizer of {self._name} has no chat template. Use a chat model, or set dataset.chat=false, "
                "which gives a text as it is and joins messages with line breaks."
            )
        text = self._rendered(turns, not is_answered)
        if not is_answered:
            return text, None
        # Templates may trim a reply, or put an empty block of reasoning before it. A stand-in shows where it goes.
        marked = self._rendered([*turns[:-1], {**turns[-1], "content": "\ue000"}], False)
        before = marked.rpartition("\ue000")[0]
        start = len(before) if before and text.startswith(before) else text.rfind(_said(turns[-1]).strip())
        return text, start if start >= 0 else None

    def _rendered(self, turns: Messages, asks: bool) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=asks))
        except Exception as error:
            raise Unusable(f"does not fit the chat template: {' '.join(str(error).split())[:200]}") from error


def _checked(turns: Messages) -> Messages:
    for turn in turns:
        if not isinstance(turn, dict) or not isinstance(turn.get("role"), str) or not _has_content(turn):
            raise Unusable(
                f'has {turn!r:.80} among its messages, which must be like {{"role": "user", "content": "Hi"}}'
            )
    # Arrow gives every message the fields that any has.
    return [{name: value for name, value in turn.items() if value is not None} for turn in turns]


def _has_content(turn: dict[str, Any]) -> bool:
    return isinstance(turn.get("content"), str) or bool(turn.get("tool_calls"))


def _said(turn: dict[str, Any]) -> str:
    return str(turn.get("content", ""))


def _valid(text: str) -> str:
    """JSON can hold half a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
