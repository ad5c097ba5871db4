"""What all tests share: no network, and the command line called in this process."""

import gc
import ipaddress
import os
import socket
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects that all stay, and each full collection would visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _own_share(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """A shard that runs in this process sets its threads and its GPU, which must not hold for the next test."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    monkeypatch.setattr("hookrun.runner.machine._share", (0, 1))
    yield
    if torch:
        torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _own_modules(request: pytest.FixtureRequest) -> Iterator[None]:
    """Many tests write a `net.py`, and none may find another's among the imported modules."""
    before = set(sys.modules)
    yield
    if folder := request.node.funcargs.get("tmp_path"):
        sys.path[:] = [entry for entry in sys.path if not entry.startswith(str(folder))]
        for name in sys.modules.keys() - before:
            if str(getattr(sys.modules[name], "__dict__", {}).get("__file__")).startswith(str(folder)):
                del sys.modules[name]


def _is_local(host: object) -> bool:
    try:
        return host in (None, "", "localhost", socket.gethostname()) or ipaddress.ip_address(str(host)).is_loopback
    except ValueError:
        return False


@pytest.fixture(autouse=True)
def _no_network(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path_factory) -> None:
    """Outside `download` tests, this process and its children find no network, and no weights downloaded before."""
    if request.node.get_closest_marker("download"):
        return
    look_up = socket.getaddrinfo

    def local_only(host, *arguments, **keywords):
        if not _is_local(host):
            raise socket.gaierror(socket.EAI_NONAME, f"{host}: only tests marked `download` may use the network")
        return look_up(host, *arguments, **keywords)

    # Imported first, so that this process's client does not stay offline for the download tests.
    import huggingface_hub.constants

    monkeypatch.setattr(socket, "getaddrinfo", local_only)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    empty_cache = str(tmp_path_factory.getbasetemp() / "no_downloads")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", empty_cache)
    monkeypatch.setenv("HF_HUB_CACHE", empty_cache)
    monkeypatch.setenv("TORCH_HOME", empty_cache)
    for name in [name for name in os.environ if name.lower() in ("http_proxy", "https_proxy", "all_proxy")]:
        monkeypatch.delenv(name)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def hookrun_cli(capsys, monkeypatch, tmp_path) -> Callable[..., Outcome]:
    """`hookrun_cli("show", path)` runs the command line in `tmp_path`."""
    from hookrun.cli import main

    monkeypatch.chdir(tmp_path)

    def call(*arguments: object) -> Outcome:
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def text_models(tmp_path_factory):
    """The folders of tiny language models, by name."""
    tiny_hf, root = pytest.importorskip("tiny_hf"), tmp_path_factory.mktemp("text_models")
    return {name: str(getattr(tiny_hf, f"save_{name}")(root / name)) for name in ("gpt2", "bert", "chat", "t5")}


@pytest.fixture
def snapshot():
    """A function that sums up everything about a model, and about torch, that a run could disturb."""
    import random

    import numpy as np
    import torch
    from torch.nn.modules import module as torch_module

    def summary(value):
        if isinstance(value, torch.Tensor):
            grad = value.grad.tolist() if value.is_leaf and value.grad is not None else None
            return id(value), value.dtype, value.device, value.stride(), value.requires_grad, value.tolist(), grad
        if isinstance(value, dict):
            return {key: summary(item) for key, item in value.items()}
        return value if isinstance(value, bool | int | float | str | None) else id(value)

    def take(model):
        modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        return {
            "modules": [summary(vars(module)) for module in modules],
            "modes": [module.training for module in model.modules()],
            "state": summary(dict(model.named_parameters())),
            "global hooks": [len(table) for name, table in vars(torch_module).items() if name.endswith("_hooks")],
            "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            "switches": (
                torch.is_grad_enabled(),
                torch.backends.mha.get_fastpath_enabled(),
                torch.backends.cuda.flash_sdp_enabled(),
                torch.are_deterministic_algorithms_enabled(),
                torch.get_num_threads(),
                torch._C._len_torch_function_stack(),
                torch.utils.checkpoint.CheckpointFunction,
            ),
        }

    return take


@pytest.fixture
def record(tmp_path):
    """`hookrun.run` into a fresh file, which is closed when the test ends."""
    import hookrun

    opened = []

    def run(model, dataset=None, **keys):
        opened.append(hookrun.run(model, dataset, output=tmp_path / f"recorded{len(opened)}.h5", **keys))
        return opened[-1]

    yield run
    for results in opened:
        results.close()
