"""A model with its data, ready for dry runs and real ones."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn

from hookrun.capturing.layers import Layers
from hookrun.capturing.repairs import Repairs
from hookrun.capturing.restore import patched
from hookrun.capturing.taps import Wanted
from hookrun.common.messages import format_bytes, log
from hookrun.common.schema import Config, names_function
from hookrun.common.targets import is_function
from hookrun.common.usercode import load_function
from hookrun.data import Samples, load_samples, open_samples
from hookrun.diagnosis import Diagnosis, DiagnosisRequest, DryRuns, diagnose
from hookrun.diagnosis.dry import EXAMPLES, ModelRaised, fill_examples
from hookrun.diagnosis.inputs import argument_names, find_inputs, with_padding
from hookrun.errors import BadInput, HookrunError, RunFailed, UnreadableSample, explain
from hookrun.models import build_model
from hookrun.models.loaded import LoadedModel, comes_from
from hookrun.runner import machine
from hookrun.runner.device import CPU, Placement, Way, is_about_devices, is_out_of_memory
from hookrun.runner.failures import first_failure
from hookrun.tensors import positions
from hookrun.tensors.batch import Sample
from hookrun.tensors.inputs import Input
from hookrun.tensors.targets import BadLabel, Target, Unit

T = TypeVar("T")

LARGE_MODEL = 256 << 20  # bytes of weights, from which on the dry runs are brief
_READABLE_TO_TRY, _SEARCH = 6, 1000
_MAKE_ROOM = "Stop what else uses that memory, or choose another device=."


@dataclass
class Supplied:
    """Python objects that take the place of what the config names."""

    model: nn.Module | None = None
    dataset: Any = None
    target: Target | None = None


class Setup:
    """The model and the data of one pass. The model can be released, and is built again when it is next needed."""

    def __init__(self, config: Config, supplied: Supplied) -> None:
        self.config, self.supplied = config, supplied
        self.placement = Placement(config)
        if is_function(config.target):  # a wrong name is refused before the model is built
            load_function(str(config.target), "target")
        if names_function(config.reduce):
            load_function(config.reduce, "reduce")
        self.model_bytes = sum(p.nbytes for p in self.model.module.parameters() if not nn.parameter.is_lazy(p))
        machine.imports_are_done()
        self.samples = open_samples(config, self.model, supplied.dataset)
        self.lengths = self.samples.lengths  # a text that cannot be used is refused before any work is done
        self._first_samples = _load_examples(self.samples, _stand_in(self) if config.generate.max_new_tokens else None)
        self.batch_that_fits: int | None = None  # once memory has run out
        self._inputs: Sequence[Input] | None = None

    @cached_property
    def model(self) -> LoadedModel:
        try:
            with self.placement.building():
                model = build_model(self.config, self.supplied.model)
        except (BadInput, MemoryError) as error:
            if is_out_of_memory(error.__cause__ or error):
                raise RunFailed(f"Out of memory while building the model. {_MAKE_ROOM}") from None
            raise
        if "weights_digest" in vars(self) and _digest(model.module) != self.weights_digest:
            raise RunFailed("The model's weights changed after the run was planned. Start the command again.")
        return model

    @cached_property
    def layers(self) -> Layers:
        return Layers(self.model.module)

    @cached_property
    def dry(self) -> DryRuns:
        where = self.placement
        return DryRuns(self.layers, self._first_samples, where.place, where.device, self.config.seed, where.rounding)

    @property
    def examples(self) -> list[Sample]:
        return self.dry.examples

    @property
    def keeps_batch(self) -> bool:
        """Whether the user chose the batch, which then stands even if it couples the samples."""
        return self.config.batch_size not in ("auto", 1) or not self.config.modes.eval

    @cached_property
    def weights_digest(self) -> str:
        return _digest(self.model.module)

    @cached_property
    def derived(self) -> dict[object, Any]:
        """What is made once for a pass, such as the weights in other forms. It goes when the model does."""
        return {}

    def once(self, key: object, make: Callable[[], T]) -> T:
        """What `make` gave when it was first asked for under this key."""
        if key not in self.derived:
            self.derived[key] = make()
        made: T = self.derived[key]
        return made

    def as_prompt(self, sample: Sample) -> Sample:
        """Under `generate`, in the form of a sample whose response is still empty."""
        return self.samples.with_response(sample, []) if self.config.generate.max_new_tokens else sample

    def release(self) -> None:
        """Free the model. The device is chosen anew, since this process may since have been given another."""
        for name in ("model", "layers", "dry", "derived"):
            vars(self).pop(name, None)
        self.placement.free()
        self.placement = Placement(self.config)

    @contextmanager
    def working(self) -> Iterator[None]:
        """The model is on its device within the block, and as it was after it."""
        try:
            with self._placed(), self._without_cache():
                dry = self.dry
                if self._inputs is None:
                    self._inputs = find_inputs(dry, argument_names(self.layers.model, dry.examples[0]))
                dry.inputs, dry.examples = self._inputs, with_padding(self._first_samples, self._inputs)
                yield
        except ModelRaised as raised:
            example = self.examples[0]
            raise first_failure(raised.__cause__ or raised, example, self.samples.where(example.index)) from raised
        except BadLabel as error:
            error.where = self.samples.where(error.index)
            raise
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, HookrunError) or not is_out_of_memory(error):
                raise
            size = format_bytes(self.model_bytes)
            raise RunFailed(f"Out of memory on {self.placement.device}, with a model of {size}. {_MAKE_ROOM}") from None

    def _placed(self) -> ExitStack:
        """Holds the model in the first way in which it runs. If there is none, the dry runs will say what is wrong."""
        ways = self.placement.ways(self.layers.model)
        faults: list[str] = []
        for way in ways if len(ways) > 1 else ():
            with self._held(way) as stack:
                fault = self._fault()
                if fault is None and faults and way.moves and way.device == CPU:
                    self._fall_back_to_cpu(ways[0].device, faults[-1])
                if fault is None:
                    return stack.pop_all()
                if is_out_of_memory(fault) or not (way.narrow or is_about_devices(fault)):
                    if way.device != CPU:
                        return stack.pop_all()
                    break
                faults.append(explain(fault))
                del fault  # whose traceback holds the copy on the device
        return self._held(ways[ways[0].narrow])

    def _held(self, way: Way) -> ExitStack:
        with ExitStack() as stack:
            stack.enter_context(self.placement.holding(self.layers, way))
            self.dry.device, self.dry.rounding = way.device, self.placement.rounding
            stack.enter_context(self.dry.keeping_parameters())
            return stack.pop_all()

    def _fault(self) -> BaseException | None:
        """What the model raises, if it runs neither on one example nor, with a graph, on two."""
        faults = []
        for count in (1, 2):
            try:
                self.dry.run(self.examples[:count], Repairs(), graph=count > 1)
                return None
            except ModelRaised as raised:
                faults.append(raised.__cause__ or raised)
        return next(filter(is_about_devices, faults), faults[0])

    def _fall_back_to_cpu(self, device: torch.device, fault: str) -> None:
        problem = f"The model works on the CPU, but on {device} it raised {fault}."
        cure = "make each tensor that it keeps a buffer, and each that it creates on its input's device"
        if self.config.device != "auto":
            raise BadInput(f"{problem} Use device=cpu, or {cure}.")
        log.warning("%s It runs on the CPU. For the GPU, %s.", problem, cure)

    @contextmanager
    def _without_cache(self) -> Iterator[None]:
        """transformers keeps every layer's keys and values for a next step. Only a user's code could read them."""
        is_asked = "use_cache" in self.config.model.kwargs or callable(self.supplied.target)
        is_asked |= is_function(self.config.target)
        settings = (getattr(module, "config", None) for module in self.layers.model.modules())
        caching = {id(each): each for each in settings if getattr(each, "use_cache", None) is True}
        with ExitStack() as stack:
            for each in caching.values() if comes_from(self.layers.model, "transformers") and not is_asked else ():
                stack.enter_context(patched(each, "use_cache", False))
            yield

    def diagnose(
        self, wanted: Wanted, targets: Sequence[Target], stores_target: bool = False, **modes: Any
    ) -> Diagnosis:
        """`modes` take the place of the config's."""
        changed = replace(self.config.modes, **modes)
        units = {target.layer for target in targets if isinstance(target, Unit)}
        wanted = {**wanted, **{layer: {*wanted.get(layer, ()), "activation"} for layer in units}}
        request = DiagnosisRequest(wanted, changed, targets, self.model.has_logits, self.config.axes)
        brief = self.model_bytes >= LARGE_MODEL and self.config.audit in ("auto", "all") and not self.keeps_batch
        request = replace(request, keeps_batch=self.keeps_batch, stores_target=stores_target, brief=brief)
        return diagnose(self.dry, request)

    def check_positions(self, choice: str, key: str) -> None:
        """Refuse a choice of positions that one of the texts lacks."""
        may_lack = choice not in ("all", "last") and ":" not in choice and self.samples.holds == "text"
        with closing(load_samples(self.samples, range(len(self.samples)) if may_lack else (), 0, 0)) as loaded:
            for sample in loaded:
                if isinstance(sample, Sample) and sample.mask is not None:
                    count = int(sample.mask.sum()) + (self.config.generate.max_new_tokens or 0)
                    positions.chosen(choice, self.as_prompt(sample), count, key)


def _digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.is_meta:
            value = value.dequantize() if value.is_quantized else value.to_dense()
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _stand_in(setup: Setup) -> Callable[[Sample], Sample]:
    """For the dry runs, a prompt's first tokens stand in for its response."""

    def respond(prompt: Sample) -> Sample:
        if prompt.token_ids is None or setup.model.input_spec.tokenizer is None:
            raise BadInput(f"generate needs texts and a tokenizer, and {setup.samples.where(prompt.index)} is no text.")
        return setup.samples.with_response(
            prompt, (3 * prompt.token_ids)[: min(3, setup.config.generate.max_new_tokens or 0)]
        )

    return respond


def _load_examples(samples: Samples, change: Callable[[Sample], Sample] | None) -> list[Sample]:
    """From the start of the data, whatever part a shard computes."""
    readable: list[Sample] = []
    failure, tried = None, 0
    with closing(load_samples(samples, range(min(len(samples), _SEARCH)), workers=0, ahead=0)) as loaded:
        for sample in loaded:
            if isinstance(sample, UnreadableSample):
                failure = failure or sample
                continue
            tried, sample = tried + 1, change(sample) if change else sample
            if all(sample.digest != other.digest for other in readable):  # like samples would fit any layout
                readable.append(sample)
            if tried == _READABLE_TO_TRY or sum(map(readable[0].stacks_with, readable)) == EXAMPLES:
                break
    if not readable:
        raise BadInput(f"None of the first samples can be read. {failure}")
    return fill_examples([sample for sample in readable if sample.stacks_with(readable[0])])
