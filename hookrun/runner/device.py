"""The device and the precision: getting the model and the batches there, and the results back."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hookrun.capturing.layers import Layers
from hookrun.capturing.restore import in_mode, patched, preserved
from hookrun.capturing.widening import Widening
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Key
from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.runner import machine
from hookrun.tensors.batch import Batch

CPU = torch.device("cpu")
TF32_ROUNDING = 5e-3

_ABOUT_DEVICES = re.compile(r"device|cuda|\bcpu\b|\bmps|backend", re.IGNORECASE)
_SMALLEST_NARROW = 1 << 14  # elements; a smaller weight is cheaper to widen once
_SCALE = 1024.0  # lifts gradients clear of float16's floor; a power of two, so it rounds nothing
_FAINT = 2.0**-10 / _SCALE  # a row with no larger value has lost much of itself to that floor


class Way(NamedTuple):
    """One way to run a model."""

    device: torch.device  # where the batches go
    moves: bool  # whether the model goes there too, or stays where it lies
    narrow: bool = False  # large weights that 16 bits hold exactly stay in 16 bits, and are widened at each use


class Placement:
    """Where, and in which precision, the model runs."""

    def __init__(self, config: Config) -> None:
        self.device = self._chosen = choose_device(config.device, config.precision)
        precision: torch.dtype = getattr(torch, config.precision)
        # Half precision runs under autocast, which keeps the steps that need it in float32.
        self.half = precision if precision.itemsize == 2 else None
        self.dtype = torch.float32 if self.half else precision
        self._asked, self._training, self._tf32 = config.device, not config.modes.eval, config.tf32
        self.is_narrow = False
        self._gpus: list[torch.device] = []  # those that the model runs on
        self._side_stream: torch.cuda.Stream | None = None

    @property
    def rounding(self) -> float:
        """The relative difference that arithmetic in another order can make, outside autocast."""
        if self._tf32 and self._gpus:
            return TF32_ROUNDING
        return 1e-6 if self.dtype == torch.float64 else 1e-4

    def describe(self) -> str:
        devices = dict.fromkeys([self.device, *self._gpus])
        return ", ".join(f"{d} ({torch.cuda.get_device_name(d)})" if d.type == "cuda" else str(d) for d in devices)

    def building(self) -> AbstractContextManager[Any]:
        """A model that is built on "cuda" within the block is on this process's own GPU."""
        return torch.cuda.device(self._chosen) if self._chosen.type == "cuda" else ExitStack()

    def ways(self, model: nn.Module) -> list[Way]:
        """The best first. The CPU comes last, for a model that lies there and may work nowhere else."""
        places = _places(model)
        away = [place for place in places if place != CPU]
        stays = bool(away) and all(self._asked in ("auto", place.type) for place in away)
        if stays:
            plain = [Way(place, moves=False) for place in (*away, *({CPU} & {*places}))]
        else:
            plain = [Way(device, moves=True) for device in dict.fromkeys([self._chosen, *([] if away else [CPU])])]
        can_narrow = plain[0].device != CPU and any(_narrow_weights(model, plain[0], self.dtype))
        return [plain[0]._replace(narrow=True), *plain] if can_narrow else plain

    @contextmanager
    def holding(self, layers: Layers, way: Way) -> Iterator[None]:
        """The model is on the device, in the precision and the mode asked for, until the block ends."""
        model, self.device, self.is_narrow = layers.model, way.device, way.narrow
        devices = [way.device] if way.moves else _places(model)
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._side_stream = torch.cuda.Stream(way.device) if way.device.type == "cuda" else None
        with ExitStack() as stack:
            if self._gpus:
                stack.callback(torch.cuda.empty_cache)
                stack.enter_context(torch.cuda.device(way.device if self._side_stream else self._gpus[0]))
                stack.enter_context(exact_cuda(self._tf32))
                if not self._training and any(isinstance(module, nn.RNNBase) for module in model.modules()):
                    # cuDNN's recurrent kernels have no backward pass in eval mode.
                    stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                    torch.backends.cudnn.enabled = False
            stack.enter_context(preserved(model))
            narrow = self._convert(model, way)
            contexts: list[AbstractContextManager[Any]] = [Widening(narrow, self.dtype)] if narrow else []
            if (default := torch.get_default_device()) != CPU:  # which then holds for the model alone
                contexts.append(default)
                stack.enter_context(CPU)
            stack.enter_context(patched(layers, "contexts", tuple(contexts)))
            if len(devices) > 1:
                stack.enter_context(patched(layers, "home", way.device))
            stack.enter_context(in_mode(model, self._training))
            yield

    def _convert(self, model: nn.Module, way: Way) -> list[Tensor]:
        """Returns the weights that stay narrow."""
        narrow = [(p, p.data, dtype) for p, dtype in _narrow_weights(model, way, self.dtype)] if way.narrow else []
        for parameter, data, _ in narrow:
            parameter.data = data.new_empty(0)  # out of the way of the conversion
        model.double() if self.dtype == torch.float64 else model.float()
        if way.moves:
            model.to(way.device)
        for parameter, data, dtype in narrow:
            parameter.data = data.to(dtype).to(parameter.device)
        return [parameter for parameter, _, _ in narrow]

    def free(self) -> None:
        """Give back the GPU memory of a model that is no longer held."""
        if self._gpus:
            gc.collect(1)
            torch.cuda.empty_cache()

    def autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.half) if enabled and self.half else ExitStack()

    def place(self, batch: Batch) -> Batch:
        return batch.map_tensors(self._upload)

    def _upload(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        if self._side_stream is None or tensor.device.type != "cpu":
            return tensor.to(dtype).to(self.device)
        main = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._side_stream):
            tensor = tensor.pin_memory().to(self.device, non_blocking=True)
        main.wait_stream(self._side_stream)
        tensor.record_stream(main)
        return tensor.to(dtype)

    def download(self, tensors: Sequence[Tensor]) -> Callable[[], list[NDArray[Any]]]:
        """Starts the copies. The function returned waits for them all at once, on whichever thread calls it."""
        tensors = [tensor.detach() for tensor in tensors]
        if self._side_stream is None:
            copies = [tensor.cpu() for tensor in tensors]
            return lambda: [tensor.numpy() for tensor in copies]
        tensors = [tensor.contiguous() for tensor in tensors]
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        stream = torch.cuda.Stream(self.device)  # not that of the uploads, which the next batch is waiting for
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor, non_blocking=True)
                if tensor.is_cuda:
                    tensor.record_stream(stream)
        done = stream.record_event()

        def wait() -> list[NDArray[Any]]:
            done.synchronize()
            return [copy.numpy() for copy in copies]

        return wait


def _places(model: nn.Module) -> list[torch.device]:
    """The devices that hold the model, in the order of its layers. Offloaded weights lie on none."""
    tensors: Sequence[Tensor] = [*model.parameters()] or [*model.buffers()]
    return list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_meta))


def _narrow_weights(model: nn.Module, way: Way, dtype: torch.dtype) -> Iterator[tuple[Tensor, torch.dtype]]:
    """The large weights that 16 bits hold exactly, each with that type.

    Those of a half-precision checkpoint that was loaded in float32 are looked for only if memory is short.
    """
    weights = [p for p in model.parameters() if type(p) is nn.Parameter and p.is_floating_point() and not p.is_meta]
    is_short = way.moves and way.device.type == "cuda"
    is_short = is_short and 2 * dtype.itemsize * sum(map(torch.numel, weights)) > torch.cuda.mem_get_info(way.device)[0]
    recurrent = {*chain.from_iterable(m.parameters() for m in model.modules() if isinstance(m, nn.RNNBase))}
    for weight in weights:
        if weight.ndim > 1 and weight.numel() >= _SMALLEST_NARROW and weight not in recurrent:
            for narrow in (torch.bfloat16, torch.float16):
                may_fit = is_short and weight.dtype.itemsize > 2
                if weight.dtype == narrow or (may_fit and torch.equal(weight.data.to(narrow).to(weight.dtype), weight)):
                    yield weight, narrow
                    break


def choose_device(asked: str, precision: str) -> torch.device:
    gpus = torch.cuda.device_count() if asked != "cpu" and torch.cuda.is_available() else 0
    has_mps = torch.backends.mps.is_available()
    if asked == "auto":
        asked = "cuda" if gpus else "mps" if has_mps and precision != "float64" else "cpu"
    device = torch.device(asked)
    if device.type == "cuda":
        if not gpus:
            reason = (
                "no GPU is visible" if torch.version.cuda or torch.version.hip else "this torch has no CUDA support"
            )
            raise BadInput(f"device={asked} needs a GPU, but {reason}. Use device=cpu or device=auto.")
        if ":" in asked and device.index >= gpus:
            raise BadInput(f"device={asked} does not exist: the GPUs are cuda:0 to cuda:{gpus - 1}.")
        return device if ":" in asked else torch.device("cuda", machine.slot() % gpus)
    if device.type == "mps" and not has_mps:
        raise BadInput("device=mps needs an Apple GPU, and torch finds none. Use device=cpu or device=auto.")
    if device.type == "mps" and precision == "float64":
        raise BadInput("device=mps has no float64. Use device=cpu, or precision=float32.")
    return device


@contextmanager
def exact_cuda(tf32: bool) -> Iterator[None]:
    """Deterministic kernels where torch has them, and float32 arithmetic in float32 unless `tf32`."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    with ExitStack() as stack:
        # torch has an old and a new switch for TF32. Setting the old one sets both, and once they differ it raises
        # wherever the old one is read, as in a model's own `cudnn.flags()`.
        for owner in (matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul):
            stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        matmul.allow_tf32 = cudnn.allow_tf32 = tf32
        for owner in (matmul, cudnn.conv, cudnn.rnn):
            owner.fp32_precision = "tf32" if tf32 else "ieee"
        for owner, name, value in (
            (cudnn, "deterministic", True),
            (cudnn, "benchmark", False),
            (torch.utils.deterministic, "fill_uninitialized_memory", False),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        stack.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
        backends.cuda.enable_cudnn_sdp(False)  # the one attention kernel with no deterministic backward pass
        if not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def uses_tf32(model: nn.Module, device: torch.device) -> bool:
    """Whether the caller's settings round this model's float32 products to ten bits, as cuDNN does by default."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    backends: Any = torch.backends
    used = {
        backends.cuda.matmul: True,
        backends.cudnn.conv: any(parameter.ndim > 2 for parameter in model.parameters()),
        backends.cudnn.rnn: any(isinstance(module, nn.RNNBase) for module in model.modules()),
    }
    return any(is_used and owner.fp32_precision == "tf32" for owner, is_used in used.items())


def is_about_devices(error: BaseException) -> bool:
    return not is_out_of_memory(error) and bool(_ABOUT_DEVICES.search(str(error)))


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return (
        isinstance(error, torch.OutOfMemoryError | MemoryError) or "out of memory" in text or "can't allocate" in text
    )


class RangeGuard:
    """Keeps a computation in float16 from overflowing, and its gradients from vanishing. Other precisions need none."""

    def __init__(self, precision: torch.dtype | None) -> None:
        self._is_needed = precision == torch.float16
        self._always_zero: set[Key] = set()
        self._has_warned = False

    def gradient_scale(self, half: bool) -> float:
        return _SCALE if half and self._is_needed else 1.0

    def spoilt(self, tensors: Iterable[tuple[Key, Tensor]]) -> list[Key]:
        """Those of a half-precision pass that overflowed or lost a gradient, and must be computed in float32."""
        peaks = _row_peaks(tensors) if self._is_needed else []
        faults = [
            ~peak.isfinite().all()
            | ((peak < _FAINT).any() & (key.kind in GRADIENT_KINDS and key not in self._always_zero))
            for key, peak in peaks
        ]
        flags = torch.stack(faults).tolist() if faults else []  # the one wait for the device in this batch
        return [key for (key, _), is_spoilt in zip(peaks, flags, strict=True) if is_spoilt]

    def note_exact(self, spoilt: Iterable[Key], tensors: Iterable[tuple[Key, Tensor]]) -> None:
        """Learn from the float32 tensors which gradients are truly zero."""
        zero = {key for key, peak in _row_peaks(tensors) if not peak.any()}
        self._always_zero |= zero
        if not self._has_warned and set(spoilt) - zero:
            self._has_warned = True
            log.warning("Some batches leave float16's range, and are computed in float32. bfloat16 has a wider range.")


def _row_peaks(tensors: Iterable[tuple[Key, Tensor]]) -> list[tuple[Key, Tensor]]:
    return [(key, t.reshape(len(t), -1).abs().amax(1)) for key, t in tensors if t.is_floating_point()]
