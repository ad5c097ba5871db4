"""The rows of linear layers that never reach the output that is read: padding, and a last block's other tokens."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from hookrun.capturing.forward import forward
from hookrun.capturing.replay import Memory, Offsets
from hookrun.diagnosis.dry import difference
from hookrun.runner.batch_result import BatchResult
from hookrun.runner.edit_plan import outcomes
from hookrun.runner.engine import Engine
from hookrun.runner.strategy import Strategy


def idle_rows(engine: Engine, base: Sequence[BatchResult], memory: Memory, strategy: Strategy) -> dict[int, Tensor]:
    """Flags by weight, for one batch. Those that get no gradient are proposed, and must then bear a large change."""
    batch, kept = base[0].batch, {weight: pair[1] for weight, pair in memory.products.items() if pair}
    with suppress(Exception):  # such as a model with no backward pass, of which every row is then computed
        with engine.running(batch, graph=True):
            zeros = {weight: torch.zeros_like(output, requires_grad=True) for weight, output in kept.items()}
            taps = engine.taps(batch, strategy, Offsets(zeros), fuses=False)
            output = forward(engine.layers, engine.rebuilt(batch), taps).output
            readouts = [target.readout for target in engine.diagnosis.targets]
            read = [readout.values(output, batch, base[0].predicted) for readout in readouts]
            read += [scores for scores in [readouts[0].scores(output, batch)] if scores is not None]
            total = torch.stack([(each * torch.randn_like(each)).sum() for each in read]).sum()
            gradients = torch.autograd.grad(total, [*zeros.values()], materialize_grads=True)
            idle = {weight: ~gradient.ne(0).any(1) for weight, gradient in zip(zeros, gradients, strict=True)}
            noise = {w: torch.randn_like(kept[w]) * 3 * kept[w].std() * flags[:, None] for w, flags in idle.items()}
        if any(flags.any() for flags in idle.values()):
            shaken = engine.run_batch(engine.rebuilt(batch), strategy, base[0].predicted, [Offsets(noise)], wanted={})
            pairs = (pair for ours, theirs in zip(shaken, base, strict=True) for pair in outcomes(ours, theirs))
            if all(difference(*pair) <= engine.placement.rounding for pair in pairs):
                return idle
    return {}
