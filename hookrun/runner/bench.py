"""A model with its data, ready to be asked questions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hookrun.capturing.recorder import Wanted
from hookrun.data import open_samples
from hookrun.diagnosis import Diagnosis, DryRuns, Question, diagnose
from hookrun.diagnosis.dry import ModelRaised
from hookrun.models import build_model
from hookrun.runner import machine
from hookrun.runner.engine import Engine
from hookrun.runner.examples import load_examples, model_failure
from hookrun.runner.placement import Placement
from hookrun.schema import Config
from hookrun.sites import Layers
from hookrun.targets import BadLabel, Target
from hookrun.usercode import load_function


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
        self.subject = build_model(config, supplied.model)
        machine.imports_are_done()
        self.layers = Layers(self.subject.module)
        self.model_bytes = sum(p.nbytes for p in self.subject.module.parameters() if not nn.parameter.is_lazy(p))
        self.samples = open_samples(config, self.subject, supplied.dataset)
        examples, placement = load_examples(self.samples), self.placement
        self.dry = DryRuns(self.layers, examples, placement.place, placement.device, config.seed, placement.rounding)

    @contextmanager
    def working(self) -> Iterator[None]:
        """The model is on its device within the block, and as it was after it."""
        try:
            with self.placement.holding(self.layers.model):
                yield
        except ModelRaised as raised:
            example = self.dry.examples[0]
            raise model_failure(raised.__cause__ or raised, example, self.samples.where(example.index)) from raised
        except BadLabel as error:
            error.where = self.samples.where(error.index)
            raise

    def diagnose(self, wanted: Wanted, **modes: Any) -> Diagnosis:
        config = self.config
        question = Question(wanted, replace(config.modes, **modes), self.target, self.subject.has_logits, config.axes)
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
