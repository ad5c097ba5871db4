"""Which samples share a batch: neighbours, or for sequences those of like length, under a budget of tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from hookrun.common.records import Chunk
from hookrun.errors import UnreadableSample
from hookrun.tensors.batch import Sample

_POOL_BATCHES = 64  # so many batches' samples are sorted at once
_POOL_TOKENS = 1 << 18  # but no more than this, since they wait in memory
_GENERATING = 4
_MOST_SAMPLES = 1024
_TOLERATED_PADDING = 0.08


@dataclass(frozen=True)
class Grouping:
    """`tokens` is the budget of a batch of sequences, padding included. Without one, a batch has `size` samples."""

    size: int
    sorts: bool = False
    tokens: int | None = None
    pairs: int | None = None  # a budget of tokens times length, where attention maps are stored
    accepts_one: bool = True
    growth: int = 0  # the tokens that each sample has yet to gain

    def for_generating(self, tokens: int) -> "Grouping":
        """A step takes one token of each sample, so many more samples fill it."""
        return replace(self, tokens=self.tokens and _GENERATING * self.tokens, pairs=None, growth=tokens)

    def groups(
        self, indices: Sequence[int], loaded: Iterable[Sample | UnreadableSample], skips: bool
    ) -> Iterator[list[Sample] | Chunk]:
        """Samples that stack, and an empty chunk for each that is left out. Unless it `skips`, that one is raised."""
        pool: list[Sample] = []
        held = 0
        for position, (index, sample) in enumerate(zip(indices, loaded, strict=True)):
            if isinstance(sample, UnreadableSample):
                if skips:
                    yield Chunk([], {}, unreadable={index: (sample.sample_id, sample.reason)})
                    continue
                yield from self._emptied(pool)
                raise sample
            if pool and not self.sorts and not sample.stacks_with(pool[0]):
                yield from self._emptied(pool)
            held = length(sample) + (held if pool else 0)
            pool.append(sample)
            would_strand_last = not self.accepts_one and position == len(indices) - 2
            if self._is_full(len(pool), held) and not would_strand_last:
                yield from self._emptied(pool)
        yield from self._emptied(pool)

    def _is_full(self, samples: int, tokens: int) -> bool:
        if not self.sorts:
            return samples >= self.size
        if self.tokens is None:
            return samples % self.size == 0 and (samples >= _POOL_BATCHES * self.size or tokens >= _POOL_TOKENS)
        return tokens >= min(_POOL_BATCHES * self.tokens, _POOL_TOKENS)

    def _emptied(self, pool: list[Sample]) -> list[list[Sample]]:
        samples, pool[:] = list(pool), []
        return self.batches(samples) if self.sorts else [samples] if samples else []

    def batches(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """The longest batch comes first, and then the shortest: what holds for both holds for those between."""
        by_form: dict[object, list[Sample]] = {}
        for sample in sorted(samples, key=length, reverse=True):
            by_form.setdefault(sample.form, []).append(sample)
        batches = [batch for alike in by_form.values() for batch in self._cut(alike)]
        batches.sort(key=lambda batch: -length(batch[0]))
        return [*batches[:1], *batches[1:][-1:], *batches[1:-1]]

    def _cut(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        """`samples` go from long to short."""
        batch: list[Sample] = []
        longest = real = 0
        for sample in samples:
            own = length(sample) + self.growth
            if batch and not self._has_room(len(batch) + 1, longest, real + own):
                yield batch
                batch = []
            longest, real = (longest, real + own) if batch else (own, own)
            batch.append(sample)
        yield batch

    def _has_room(self, samples: int, longest: int, real: int) -> bool:
        if self.tokens is None:
            return samples <= self.size
        padded = samples * longest
        fits = padded <= self.tokens and samples <= _MOST_SAMPLES and padded * longest <= (self.pairs or float("inf"))
        return fits and padded - real <= _TOLERATED_PADDING * max(padded, self.tokens / 2)


def length(sample: Sample) -> int:
    """Its tokens, with those of a decoder. Zero for what is no sequence."""
    return (0 if sample.mask is None else len(sample.mask)) + len(sample.decoder_tokens or ())
