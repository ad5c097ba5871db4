"""From `target=` as it was typed to what a `Readout` takes: names, columns and tokens become classes."""

import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from hookrun.common.messages import did_you_mean, some
from hookrun.common.schema import Config
from hookrun.common.targets import FORMS, KEYWORDS, TypedTerm, is_function, parse_terms, parse_unit
from hookrun.common.usercode import load_function
from hookrun.diagnosis.dry import difference
from hookrun.errors import BadInput
from hookrun.runner.setup import Setup
from hookrun.tensors import trees
from hookrun.tensors.batch import Sample
from hookrun.tensors.continuations import generated_input
from hookrun.tensors.targets import Formula, Target, Term, Unit


class Targets:
    """Resolves the targets of one pass. Whatever cannot work, for any sample, is refused here."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._tokenizer = setup, setup.model.input_spec.tokenizer
        self._names = setup.model.output_names or setup.samples.class_names or []
        self._resolve = cache(self._from_text)

    def of(self, config: Config) -> Target:
        if self._setup.supplied.target is not None:
            return self._setup.supplied.target
        return config.target if isinstance(config.target, int) else self._resolve(config.target)

    def _from_text(self, text: str) -> Target:
        setup = self._setup
        if is_function(text):
            return load_function(text, "target")
        if text == "loss" and setup.examples[0].label is None and self._is_language_model:
            self._require_causal("target=loss without labels is the next-token loss")
            return "next_token_loss"
        if text in KEYWORDS:
            return text
        if unit := parse_unit(text):
            layers = set(setup.layers.select([unit[0]]).values())
            if len(layers) > 1:
                raise BadInput(f"target={text} matches {some(sorted(layers))}. Name one layer.")
            return Unit(layers.pop(), unit[1])
        if terms := parse_terms(text):
            formula = Formula(text, tuple(self._term(term, f"target={text}") for term in terms))
            if (
                getattr(self._tokenizer, "mask_token_id", None) in (setup.examples[0].token_ids or ())
                and self._is_language_model
            ):
                raise BadInput(
                    f"target={text} is read at the last token, and not at the mask token that the text holds. "
                    "Name a function that reads the logits there: target=file.py:fn."
                )
            if formula.is_continued:
                self._require_causal(f"target={text} has an answer of several tokens, which are read one after another")
            return formula
        if self._is_language_model:
            fix = f"""Type 'target=logit(" {text}")'. A target is {FORMS}."""
            raise BadInput(f"target={text}: a language model has tokens. {fix}")
        try:
            return self._class(text, f"target={text}", KEYWORDS)
        except BadInput as error:
            raise BadInput(f"{error} A target is {FORMS}.") from None

    def _term(self, typed: TypedTerm, setting: str) -> Term:
        samples, operand = self._setup.samples, typed.operand

        @cache
        def read(value: object) -> tuple[int, ...]:
            classes = self._classes(value, setting)
            if len(classes) > 1 and typed.function == "logit":
                pieces = [self._tokenizer.decode([token]) for token in classes]
                raise BadInput(f"{setting}: {value!r} is several tokens, {pieces}. Use logprob(...), or another word.")
            return classes

        def at(index: int, value: Any) -> tuple[int, ...]:
            try:
                return read(value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)
            except (BadInput, TypeError) as error:
                reason = error if isinstance(error, BadInput) else f"{setting}: {value!r:.60} is no class and no token."
                raise BadInput(f"{samples.where(index)}: {reason}") from None

        classes: Callable[[Sample], Sequence[int]]
        if not typed.quoted and (column := self._column(operand)) is not None:
            known = [at(index, column[index]) for index in range(len(samples))]
            classes = lambda sample: known[sample.index]  # noqa: E731
        elif not typed.quoted and operand in self._setup.examples[0].extras:  # of the user's own Dataset
            known = [at(example.index, example.extras[operand]) for example in self._setup.examples]
            classes = lambda sample: at(sample.index, sample.extras.get(operand))  # noqa: E731
        else:
            is_number = not typed.quoted and operand.isdecimal()
            if self._is_language_model and not (typed.quoted or is_number):
                hint = did_you_mean(operand, samples.columns) or f' For the token, type {typed.function}(" {operand}").'
                raise BadInput(f"{setting}: the data has no column {operand!r}.{hint}")
            known = [read(int(operand) if is_number else operand)]
            classes = lambda _: known[0]  # noqa: E731
        highest = max(range(len(known)), key=lambda index: max(known[index]))
        where = samples.where(highest) if len(known) == len(samples) > 1 else ""
        longest = max(map(len, known))
        classes = samples.checked_answers(classes, known) if longest > 1 else classes
        return Term(typed.sign, typed.function == "logprob", classes, longest, max(known[highest]), where)

    def _column(self, name: str) -> Sequence[Any] | None:
        samples = self._setup.samples
        if name in ("label", self._setup.config.dataset.label_column) and samples.labels is not None:
            as_words = samples.labels_are_text and self._is_language_model
            return [self._words(label) for label in samples.labels] if as_words else samples.labels
        column: Sequence[Any] | None = samples.table().get(name)
        return column

    def _words(self, label: int) -> str:
        return (self._setup.samples.class_names or [])[label]

    def _classes(self, value: object, setting: str) -> tuple[int, ...]:
        if isinstance(value, str) and self._is_language_model:
            if tokens := self._tokenizer(value, add_special_tokens=False)["input_ids"]:
                if self._tokenizer.unk_token_id in tokens and self._tokenizer.unk_token not in value:
                    raise BadInput(f"{setting}: the tokenizer has no token for {value!r}.")
                return tuple(tokens)
        elif isinstance(value, str) and not value.strip().isdecimal():
            return (self._class(value, setting, self._setup.samples.columns),)
        elif value is not None and re.fullmatch(r"\s*\d+(\.0)?\s*", str(value)):
            return (int(float(str(value))),)
        raise BadInput(f"{setting}: {value!r:.60} is no class and no token.")

    def _class(self, name: str, setting: str, others: Sequence[str]) -> int:
        """By its whole name, or else by one of the names that commas part, in any case."""
        plain = [{_plain(part) for part in (known, *known.split(","))} for known in self._names]
        found = [number for number, known in enumerate(self._names) if known == name]
        found = found or [number for number, parts in enumerate(plain) if _plain(name) in parts]
        if len(found) > 1:
            raise BadInput(f"{setting}: the classes {some(found)} are all called {name!r}. Give the number.")
        if not found:
            hint = did_you_mean(name, [*others, *(known.split(",")[0] for known in self._names)])
            having = f"the model has no class {name!r}" if self._names else "the model does not name its classes"
            raise BadInput(f"{setting}: {having}.{hint or ' Give a number, or name them with dataset.classes=.'}")
        return found[0]

    @cached_property
    def _is_language_model(self) -> bool:
        return self._tokenizer is not None and self._token_logits(self._setup.examples[0]) is not None

    def _token_logits(self, sample: Sample) -> Tensor | None:
        outputs = trees.tensors(self._setup.dry.as_it_came([sample]))
        return next((each for each in outputs if each.ndim == 3 and each.shape[-1] >= self._tokenizer.vocab_size), None)

    def _require_causal(self, why: str) -> None:
        """A later token must leave the earlier ones' logits as they are."""
        example, inputs = self._setup.examples[0], self._setup.dry.inputs
        if inputs and (read := generated_input(inputs)).may_strip:
            longer = read.marked(read.resized(example, 3), example.inputs[0].new_ones(3).bool())
            first, second = (self._token_logits(each) for each in (longer, read.resized(longer, 4)))
            if first is not None and first.shape[1] == 1:
                raise BadInput(f"{why}, and this model gives the logits of the last position alone. Return them all.")
            if first is not None and second is not None and difference(first[:, :2], second[:, :2]) < 1e-2:
                return
        raise BadInput(
            f"{why}, and this model does not read from left to right. Use logit(X) of one token, or a function."
        )


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())
