"""A model with its data, ready to be asked questions."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hookrun.capturing.layers import Layers
from hookrun.capturing.recorder import Wanted
from hookrun.common.schema import Config
from hookrun.common.usercode import load_function
from hookrun.data import Samples, load_samples, open_samples
from hookrun.diagnosis import Diagnosis, DryRuns, Question, diagnose
from hookrun.diagnosis.dry import ModelRaised
from hookrun.diagnosis.examples import EXAMPLES, fill_examples
from hookrun.errors import BadInput, HookrunError, RunFailed, UnreadableSample, explain
from hookrun.models import build_model
from hookrun.runner import machine
from hookrun.runner.engine import Engine
from hookrun.runner.placement import Placement, is_out_of_memory
from hookrun.tensors import trees
from hookrun.tensors.batch import Arguments, Sample
from hookrun.tensors.targets import BadLabel, Target

_READABLE_TO_TRY, _SEARCH = 6, 1000
_MISMATCH = re.compile("shape|size|dim|channel|dtype|type|expected|argument|index out of range|match", re.IGNORECASE)


@dataclass
class Supplied:
    """Python objects that take the place of what the config names."""

    model: nn.Module | None = None
    dataset: Any = None
    target: Target | None = None


class Bench:
    def __init__(self, config: Config, supplied: Supplied) -> None:
        self.config = config
        self.placement = Placement(config)
        self.target: Target = config.target if supplied.target is None else supplied.target
        if isinstance(self.target, str) and ":" in self.target:
            self.target = load_function(self.target, "target")
        self.loaded = build_model(config, supplied.model)
        machine.imports_are_done()
        self.layers = Layers(self.loaded.module)
        self.model_bytes = sum(p.nbytes for p in self.loaded.module.parameters() if not nn.parameter.is_lazy(p))
        self.samples = open_samples(config, self.loaded, supplied.dataset)
        examples, placement = _load_examples(self.samples), self.placement
        self.dry = DryRuns(self.layers, examples, placement.place, placement.device, config.seed, placement.rounding)

    @contextmanager
    def working(self) -> Iterator[None]:
        """The model is on its device within the block, and as it was after it."""
        try:
            with self.placement.holding(self.layers.model), self.dry.keeping_parameters():
                yield
        except ModelRaised as raised:
            example = self.dry.examples[0]
            raise _model_failure(raised.__cause__ or raised, example, self.samples.where(example.index)) from raised
        except BadLabel as error:
            error.where = self.samples.where(error.index)
            raise

    def diagnose(self, wanted: Wanted, **modes: Any) -> Diagnosis:
        config = self.config
        question = Question(wanted, replace(config.modes, **modes), self.target, self.loaded.has_logits, config.axes)
        return diagnose(self.dry, question)

    @contextmanager
    def engine(self, wanted: Wanted, diagnosis: Diagnosis) -> Iterator[Engine]:
        """With the parameters frozen, the graph starts at the first probe."""
        repairs = diagnosis.repairs
        frozen = [p for p in self.layers.model.parameters() if p.requires_grad]
        frozen = frozen if repairs.force_grad or not repairs.keep_graph else []
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
            yield Engine(self.layers, wanted, diagnosis, self.placement, self.config.seed)
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)


def _load_examples(samples: Samples) -> list[Sample]:
    """From the start of the data, whatever part a shard computes."""
    readable: list[Sample] = []
    failure, tried = None, 0
    with closing(load_samples(samples, range(min(len(samples), _SEARCH)), workers=0, ahead=0)) as loaded:
        for sample in loaded:
            if isinstance(sample, UnreadableSample):
                failure = failure or sample
                continue
            tried += 1
            if all(sample.digest != other.digest for other in readable):  # like samples would fit any layout
                readable.append(sample)
            if tried == _READABLE_TO_TRY or sum(map(readable[0].stacks_with, readable)) == EXAMPLES:
                break
    if not readable:
        raise BadInput(f"None of the first samples can be read. {failure}")
    return fill_examples([sample for sample in readable if sample.stacks_with(readable[0])])


def _model_failure(error: BaseException, example: Sample, where: str) -> HookrunError:
    """What to tell the user when the model does not run on the first sample."""
    if is_out_of_memory(error):
        return RunFailed("Out of memory in the dry runs. Ask for fewer layers, or use a smaller preprocess.size.")
    if not isinstance(error, TypeError | IndexError) and not _MISMATCH.search(str(error)):
        return RunFailed(f"On {where} the model raised {explain(error)}.")
    given = Arguments(example.args, example.kwargs).flat()
    shapes = ", ".join(
        f"{'' if path == '.0' else path[1:] + ' '}{str(leaf.dtype).removeprefix('torch.')} {tuple(leaf.shape)}"
        for path, leaf in trees.leaves(given).items()
    )
    return BadInput(
        f"The model does not take {where}, which is {shapes or 'no tensor'} before the batch axis is added. "
        f"It raised {explain(error)}. Give it data of the shape and type that it expects, "
        "or set preprocess.size or dataset.shape."
    )
