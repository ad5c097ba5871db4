"""Choices that change the speed and nothing else. Each follows from the model and the machine, never from a timing."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from hookrun.diagnosis import Diagnosis
from hookrun.runner import machine
from hookrun.runner.bench import Bench
from hookrun.runner.engine import Engine, Outcome
from hookrun.schema import Config


@dataclass
class Tuning:
    def describe(self) -> dict[str, Any]:
        return {}

    def apply(self, engine: Engine) -> None:
        pass


def tune(engine: Engine, bench: Bench) -> tuple[Tuning, Outcome]:
    return Tuning(), next(engine.record(bench.dry.examples[: 1 if engine.diagnosis.runs_alone else 2]))


def batch_size(bench: Bench, diagnosis: Diagnosis, stored_bytes: int) -> int:
    config = bench.config
    if isinstance(config.batch_size, int):
        return config.batch_size
    if diagnosis.coupled and config.modes.eval and diagnosis.runs_alone:
        return 1
    return 8


def workers(config: Config, device: torch.device) -> int:
    return config.workers if isinstance(config.workers, int) else machine.usable_cores()
