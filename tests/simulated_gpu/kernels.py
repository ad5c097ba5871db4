"""Replaces each CUDA kernel by the CPU's, run on the same memory."""

import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

aten, CPU = torch.ops.aten, torch.device("cpu")

_NEED_NO_KERNEL = {
    *("empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "is_pinned", "_pin_memory"),
    *("_efficientzerotensor", "_fused_sdp_choice", "_local_scalar_dense", "_reshape_alias", "copy_"),
}
_TAKE_CPU_INDICES = {"index", "index_put_", "_index_put_impl_"}
_TAKE_NUMBERS = ("bitwise_", "remainder", "fmod", "pow", "xlogy", "copysign")  # which arrive in place of tensors
_native_copy = torch.library.get_kernel("aten::copy_", "CUDA")


def _map(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)([_map(change, item) for item in value])
    return {key: _map(change, item) for key, item in value.items()} if isinstance(value, dict) else value


def _on_host(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    if not tensor.numel():
        return alias.new_empty(tensor.shape)
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return alias.conj() if tensor.is_conj() else alias


def _common_device(name, args, kwargs):
    """Raises as CUDA does for tensors on two devices."""
    tensors = []
    _map(tensors.append, (args, kwargs))
    device = kwargs.get("device") or next(tensor.device for tensor in tensors if tensor.is_cuda)
    device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    for tensor in tensors:
        is_allowed = not tensor.is_cuda and (not tensor.ndim or (name in _TAKE_CPU_INDICES and args[0].is_cuda))
        if tensor.device != device and not is_allowed:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}! (in {name})"
            )
    return device


@contextmanager
def _drawing_from(generator):
    """The CPU's generator stands in for the GPU's, which moves on."""
    generator.set_offset((offset := generator.get_offset()) + 4)
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**62)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def _by_the_cpu(operation):
    name = operation._schema.name.partition("::")[2]
    call = operation.overloadpacket if name.startswith(_TAKE_NUMBERS) else operation

    def compute(args, kwargs):
        if name.endswith("softmax_backward_data") and args[3] != args[0].dtype:  # only CUDA changes the type here
            return operation(*args[:3], args[0].dtype).to(args[3])
        if name in ("_softmax", "_log_softmax") and args[2]:  # and here
            args = (args[0].float(), args[1], False)
        device, aliases = _common_device(name, args, kwargs), {}

        def down(tensor, alias=None):
            alias = _on_host(tensor) if alias is None else alias
            aliases[id(alias)] = alias, tensor
            return alias

        def up(result):
            if id(result) in aliases:
                return aliases[id(result)][1]
            if result.is_nested or result.is_quantized:
                pytest.skip("the simulated GPUs have no nested or quantised tensors")
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
            _on_host(tensor).copy_(result)
            return tensor

        positional, named = _map(down, (args, kwargs))
        outs = [a.name for a in operation._schema.arguments if a.is_out and torch.is_tensor(kwargs.get(a.name))]
        named |= {out: down(kwargs[out], named[out].clone()) for out in outs}  # copies, which can be resized
        named |= {key: value for key, value in (("device", CPU), ("generator", None)) if key in named}
        draws = torch.Tag.nondeterministic_seeded in operation.tags
        generator = kwargs.get("generator") or torch.cuda.default_generators[device.index]
        with _drawing_from(generator) if draws else nullcontext():
            result = call(*positional, **named)
        for out in outs:
            if kwargs[out].shape != named[out].shape:
                kwargs[out].resize_(named[out].shape)
            _on_host(kwargs[out]).copy_(named[out])
        return _map(up, result)

    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            return compute(args, kwargs)

    return kernel


def _copy(keys, to, source, non_blocking=False):
    """Plain copies between the host and a GPU go through the runtime, and so through its streams."""
    with torch._C.DisableTorchFunction():
        alike = (to.dtype, to.shape) == (source.dtype, source.shape) and to.is_contiguous() and source.is_contiguous()
        if (alike and to.is_cuda != source.is_cuda) or source.is_meta or to.is_meta:
            return _native_copy.call_boxed(keys, to, source, non_blocking)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            _on_host(to).copy_(_on_host(source))
        return to


# Kernels that the CPU lacks, as plain operations that autograd can follow.


def _attention(query, key, value, bias, dropout_p, is_causal, scale):
    options = {"scale": scale, "enable_gqa": query.size(1) != key.size(1)}
    output = aten._scaled_dot_product_attention_math(query, key, value, bias, dropout_p, is_causal, **options)[0]
    return output.transpose(1, 2).contiguous().transpose(1, 2), query.new_empty(0)


def _efficient_attention(query, key, value, bias, _, dropout_p=0.0, is_causal=False, *, scale=None):
    output, empty = _attention(query, key, value, bias, dropout_p, is_causal, scale)
    return output, empty, empty, empty


def _flash_attention(query, key, value, dropout_p=0.0, is_causal=False, _=False, *, scale=None):
    output, empty = _attention(query, key, value, None, dropout_p, is_causal, scale)
    return output, empty, empty, empty, 0, 0, empty, empty, empty


def _lstm_cell(x, hidden, cell, x_bias=None, hidden_bias=None):
    entry, forget, new, leave = (x + hidden if x_bias is None else x + hidden + x_bias + hidden_bias).chunk(4, 1)
    cell = forget.sigmoid() * cell + entry.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(x, hidden, state, x_bias=None, hidden_bias=None):
    x, hidden = ((t if bias is None else t + bias).chunk(3, 1) for t, bias in ((x, x_bias), (hidden, hidden_bias)))
    new = (x[2] + (x[0] + hidden[0]).sigmoid() * hidden[2]).tanh()
    return new + (x[1] + hidden[1]).sigmoid() * (state - new), state.new_empty(0)


def _batch_norm(x, *others):
    return *aten.native_batch_norm(x, *others), x.new_empty(0, dtype=torch.uint8)


def _unseen(function):
    """A function mode does not see inside a kernel."""

    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return function(*args, **kwargs)

    return kernel


def _cuda_operations():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        is_cudnns = rest in ("convolution", "convolution_backward")
        has_kernel = is_cudnns or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if namespace == "aten" and name not in _NEED_NO_KERNEL and has_kernel:
            yield getattr(getattr(aten, name), overload or "default")


def _replace_kernels(library, library_of_composites):
    for operation in _cuda_operations():
        if not operation.is_view:
            library.impl(operation, _by_the_cpu(operation), "CUDA", allow_override=True)
    library.impl("copy_", _copy, "CUDA", with_keyset=True, allow_override=True)
    for name, function in {
        "_scaled_dot_product_efficient_attention": _efficient_attention,
        "_scaled_dot_product_flash_attention": _flash_attention,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
        "cudnn_batch_norm": _batch_norm,
    }.items():
        for key in ("AutogradCUDA", "CUDA"):
            library_of_composites.impl(name, _unseen(function), key, allow_override=True)


def _broadcast(tensors, devices, _=0):
    """For nn.DataParallel, which would call NCCL."""
    return [[tensor.to(torch.device("cuda", device)) for tensor in tensors] for device in devices]


_libraries = [torch.library.Library("aten", "IMPL") for _ in range(2)]  # the kernels last as long as these do
with warnings.catch_warnings(action="ignore"):
    _replace_kernels(*_libraries)
torch.nn.parallel.comm.broadcast_coalesced = _broadcast
