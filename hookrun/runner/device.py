"""The device and the precision: getting the model and the batches there, and the results back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hookrun.capturing.restore import in_mode, preserved
from hookrun.common.messages import log
from hookrun.common.records import GRADIENT_KINDS, Key
from hookrun.common.schema import Config
from hookrun.errors import BadInput
from hookrun.runner import machine
from hookrun.tensors.batch import Batch

_SCALE = 1024.0  # lifts gradients clear of float16's floor; a power of two, so it rounds nothing
_FAINT = 2.0**-10 / _SCALE  # a row with no larger value has lost much of itself to that floor


class Placement:
    """Where, and in which precision, the model runs."""

    def __init__(self, config: Config) -> None:
        self.device = choose_device(config.device, config.precision)
        precision: torch.dtype = getattr(torch, config.precision)
        # Half precision runs under autocast, which keeps the steps that need it in float32.
        self.half = precision if precision.itemsize == 2 else None
        self.dtype = torch.float32 if self.half else precision
        self._training, self._tf32 = not config.modes.eval, config.tf32
        self._side_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    @property
    def rounding(self) -> float:
        """The relative difference that arithmetic in another order can make, outside autocast."""
        if self._tf32 and self.device.type == "cuda":
            return 5e-3
        return 1e-6 if self.dtype == torch.float64 else 1e-4

    def describe(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)})" if self._side_stream else str(self.device)

    @contextmanager
    def holding(self, model: nn.Module) -> Iterator[None]:
        """The model is on the device, in the precision and the mode asked for, until the block ends."""
        with preserved(model), ExitStack() as stack:
            if self.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(exact_cuda(self._tf32))
                if not self._training and any(isinstance(module, nn.RNNBase) for module in model.modules()):
                    # cuDNN's recurrent kernels have no backward pass in eval mode.
                    stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                    torch.backends.cudnn.enabled = False
            (model.double() if self.dtype == torch.float64 else model.float()).to(self.device)
            stack.enter_context(in_mode(model, self._training))
            yield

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
    arithmetic = "tf32" if tf32 else "ieee"
    settings: list[tuple[Any, str, Any]] = [
        (b, "fp32_precision", arithmetic) for b in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    ]
    settings += [(backends.cudnn, "deterministic", True), (backends.cudnn, "benchmark", False)]
    settings += [(torch.utils.deterministic, "fill_uninitialized_memory", False)]
    with ExitStack() as stack:
        for owner, name, value in settings:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True, warn_only=True)
        yield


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
