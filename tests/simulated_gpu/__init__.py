"""Two GPUs for the CUDA build of torch, on a machine that has none. Import it before torch: `pytest -p simulated_gpu`.

Tensors, streams, events, autocast, autograd's threads, the generators and both caching allocators are torch's own.
runtime.c stands in for CUDA's library, and kernels.py runs the CPU's kernel in place of each of CUDA's. So there is no
GPU's arithmetic, speed or TF32, no nested tensor, no recurrent kernel of cuDNN's, and no race between streams.
"""

import ctypes
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def _load_runtime():
    assert "torch" not in sys.modules, "simulated_gpu must be imported before torch"
    triton = Path(importlib.util.find_spec("triton").origin).parent
    headers = [*triton.parent.glob("nvidia/cu1?/include"), triton / "backends/nvidia/include"]
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, "runtime.so")
        flags = ["-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{path}" for path in headers)]
        subprocess.run(["cc", *flags, Path(__file__).with_name("runtime.c"), "-o", library], check=True)
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


_runtime = _load_runtime()
memory_limit = ctypes.c_size_t.in_dll(_runtime, "memory_limit")  # its value is the bytes that the GPUs have together
importlib.import_module(f"{__name__}.kernels")
