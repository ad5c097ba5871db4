"""Small random models made of the things that mislead a hook, with padded data of unequal samples."""

import random
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Dense(nn.Linear):
    """`tokens` is the axis of positions in its output for a sample alone, if there is just one."""

    def __init__(self, width, tokens=1, inputs=None):
        super().__init__(inputs or width, width)
        self.tokens = tokens


def mean(x, real):
    return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)


class Block(nn.Module):
    """Takes (sample, token, feature) with flags for the real tokens, and returns the same or both."""

    is_steady = True  # the first samples show all that it does
    tokens = 1

    def __init__(self, width, chance):
        super().__init__()
        self.dense, self.size, self.variant = Dense(width, self.tokens), chance.choice((2, 3, 4)), chance.random() < 0.5
        self.build(width)

    def build(self, width):
        pass


class InPlace(Block):
    def build(self, width):
        self.act = nn.LeakyReLU(0.3, inplace=True)

    def forward(self, x, real):
        y = self.dense(x)
        if self.variant:
            y += x
        self.act(y)
        return y


class Half(nn.Module):
    def forward(self, x):
        return x[..., ::2]


class Aliasing(Block):
    def build(self, width):
        self.view, self.same = Half(), nn.Identity()

    def forward(self, x, real):
        y = self.dense(x)
        view = self.view(self.same(y))
        (view if self.variant else y).mul_(2)
        return y + view.sum(-1, keepdim=True)


class Reuse(Block):
    def forward(self, x, real):
        for _ in range(self.size):
            x = self.dense(x).tanh() + x
        return x


class Pair(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = Dense(width), Dense(width)

    def forward(self, x):
        first = self.first(x)
        return first, self.second(first.tanh())


class Siblings(Block):
    def build(self, width):
        self.pair = Pair(width)

    def forward(self, x, real):
        first, second = self.pair(self.dense(x))
        return second + first if self.variant else second


class TimeMajor(Block):
    tokens = 0

    def forward(self, x, real):
        return self.dense(x.transpose(0, 1).contiguous()).transpose(0, 1)


class Folded(Block):
    tokens = 0

    def forward(self, x, real):
        ours = x.transpose(0, 1) if self.variant else x
        y = self.dense(ours.flatten(0, 1)).view(ours.shape)
        return y.transpose(0, 1) if self.variant else y


class Sorting(Block):
    is_steady = False

    def forward(self, x, real):
        order = (real.sum(1) if self.variant else mean(x, real)[:, 0]).argsort(descending=True, stable=True)
        return self.dense(x[order])[order.argsort()]


class BatchStatistics(Block):
    def forward(self, x, real):
        return self.dense(x / x[real].abs().max() if self.variant else x - 0.5 * x[real].mean(0))


class Capacity(Block):
    """An expert that takes the batch's first so many tokens."""

    is_steady = False

    def forward(self, x, real):
        taken = real & (real.flatten().cumsum(0).view_as(real) <= 9 * self.size)
        return x + self.dense(x) * taken[..., None]


class Routing(Block):
    is_steady, tokens = False, None

    def forward(self, x, real):
        chosen = real & (x[..., 0] >= mean(x, real)[:, :1])
        return x.index_put((chosen,), self.dense(x[chosen]))


class LateBranch(Block):
    is_steady = False

    def build(self, width):
        self.rare = Dense(width)

    def forward(self, x, real):
        is_rare = real.sum(1).max() > 6 if self.variant else x[real].abs().max() > 4
        return self.dense(self.rare(x).tanh() if is_rare else x)


class LateShape(Block):
    is_steady = False

    def forward(self, x, real):
        for _ in range(1 + (x.shape[1] > 6)):
            x = self.dense(x)
        return x


class State(Block):
    def build(self, width):
        self.register_buffer("memory", torch.zeros(width))
        self.calls = 0

    def forward(self, x, real):
        y = self.dense(x + self.memory.clone() + 0.1 * self.calls)
        if self.variant:
            self.memory += x.detach().mean((0, 1))
        else:
            self.calls += 1
        return y


class Chance(Block):
    def forward(self, x, real):
        return self.dense(x + (0.01 * torch.randn_like(x) if self.variant else random.random()))


class Prompt(Block):
    def build(self, width):
        self.prompt = nn.Parameter(torch.randn(1, self.size, width))

    def forward(self, x, real):
        parts = [(self.prompt.expand(len(x), -1, -1), real.new_ones(len(x), self.size)), (x, real)]
        x, real = (torch.cat(each, 1) for each in zip(*parts[:: 1 if self.variant else -1], strict=True))
        return self.dense(x), real


class Stride(Block):
    def build(self, width):
        self.convolution = nn.Conv1d(width, width, 3, self.size, 1)

    def forward(self, x, real):
        y = x[:, :: self.size] if self.variant else self.convolution((x * real[..., None]).mT).mT
        real = real[:, :: self.size]
        return self.dense(y.contiguous()), real | ~real.any(1, keepdim=True)


class Window(Block):
    def build(self, width):
        self.inner = Dense(width, tokens=None)

    def forward(self, x, real):
        padded = functional.pad(x * real[..., None], (0, 0, 0, -x.shape[1] % self.size))
        windows = self.inner(padded.reshape(-1, self.size, x.shape[2]))
        return self.dense((windows + windows.mean(1, keepdim=True)).view_as(padded)[:, : x.shape[1]])


class Attention(Block):
    def forward(self, x, real):
        return x + functional.scaled_dot_product_attention(self.dense(x), x, x, real[:, None])


class Positions(Block):
    def forward(self, x, real):
        return self.dense(x + (x.cumsum(1) if self.variant else torch.arange(x.shape[1])[:, None]).sin())


class Pooled(Block):
    tokens = None

    def forward(self, x, real):
        return x + self.dense(mean(x, real))[:, None]


BLOCKS = Block.__subclasses__()
# By the argument's name: from flags for the real tokens to its value, and back.
MARKERS = {
    "attention_mask": (lambda real: real.long(), lambda value, _: value.bool()),
    "src_key_padding_mask": (lambda real: ~real, lambda value, _: ~value),
    "mask": (lambda real: real, lambda value, _: value),
    "ignore": (lambda real: ~real, lambda value, _: ~value),
    "lengths": (lambda real: real.sum(1), lambda value, size: torch.arange(size) < value[:, None]),
}


class Model(nn.Module):
    def __init__(self, chance, width, features, marker, has_second):
        super().__init__()
        self.marker = marker
        self.embed = Dense(width, inputs=features) if features else nn.Embedding(20, width)
        self.blocks = nn.ModuleList(kind(width, chance) for kind in chance.sample(BLOCKS, chance.choice((1, 2, 3))))
        if has_second:
            self.second_embed, self.second = nn.Embedding(20, width), Dense(width)
        self.head = Dense(3, tokens=None, inputs=width)

    def forward(self, inputs, decoder_input_ids=None, decoder_attention_mask=None, **markers):
        real = torch.ones(inputs.shape[:2], dtype=torch.bool)
        if self.marker:
            real = MARKERS[self.marker][1](markers[self.marker], inputs.shape[1])
        x = self.embed(inputs) * real[..., None]
        for block in self.blocks:
            result = block(x, real)
            x, real = result if isinstance(result, tuple) else (result, real)
        pooled = mean(x.tanh(), real)
        if decoder_input_ids is not None:
            second = self.second(self.second_embed(decoder_input_ids) + pooled[:, None])
            pooled = mean(second.tanh(), decoder_attention_mask.bool())
        return self.head(pooled)


class Case(NamedTuple):
    model: Model
    data: dict  # padded
    alone: list  # each sample as a batch of one, with no padding
    about: str


def draw(chance: random.Random) -> Case:
    """The numbers of samples, tokens and features are drawn so that they often coincide."""
    count, size, width = chance.choice((6, 8)), 8, chance.choice((2, 3, 4, 6, 8))
    features, marker = chance.choice((None, 3, size)), chance.choice((*MARKERS, "attention_mask", None))
    side = "right" if marker == "lengths" else chance.choice(("left", "right"))
    has_second = chance.random() < 0.25
    model = Model(chance, width, features, marker, has_second).eval()

    def lengths():
        first = [chance.choice((3, 4, 6))] * 3 if chance.random() < 0.3 else [chance.randint(2, 6) for _ in range(3)]
        return [*first, size, *(chance.randint(1, size) for _ in range(count - 4))]

    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)

    sizes = lengths() if marker else [size] * count
    rows = [torch.randn(n, features) if features else torch.randint(1, 20, (n,)) for n in sizes]
    if features:
        rows[-2] *= 6
    data, alone = {"inputs": pad(rows)}, [{"inputs": row[None]} for row in rows]
    if marker:
        flags = [torch.ones(n, dtype=torch.bool) for n in sizes]
        data[marker] = MARKERS[marker][0](pad(flags))
        alone = [each | {marker: MARKERS[marker][0](real[None])} for each, real in zip(alone, flags, strict=True)]
    if has_second:
        ids = [torch.randint(1, 20, (n,)) for n in lengths()]
        for name, column in (("decoder_input_ids", ids), ("decoder_attention_mask", [*map(torch.ones_like, ids)])):
            data[name] = pad(column)
            alone = [each | {name: row[None]} for each, row in zip(alone, column, strict=True)]
    blocks = ", ".join(f"{type(each).__name__}({each.size}, {each.variant})" for each in model.blocks)
    return Case(model, data, alone, f"{blocks}; {width=}, {features=}, {marker=}, {side=}, {sizes=}, {has_second=}")
