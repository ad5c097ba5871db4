"""Published weights: from the cache where they are in it, and never a long wait to learn that they cannot be had."""

import contextlib
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import urlsplit

import torch

from hookrun.common.schema import ModelConfig

_SILENCE_SECONDS = 60
_silent_until: dict[tuple[str, float], float] = {}


class Unavailable(Exception):
    """A file is neither cached nor to be downloaded. The message says why."""


def patience(model: ModelConfig) -> float:
    """Seconds to wait for a server's first answer. Someone who insists on the weights waits for a slow one."""
    return 60.0 if model.pretrained is True else 6.0


def cached_hub_file(repo: str, filename: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, filename, revision=revision)
    return Path(found) if isinstance(found, str) else None


def cached_hub_names() -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    folders = Path(HF_HUB_CACHE).glob("models--*/snapshots")
    return [folder.parent.name.removeprefix("models--").replace("--", "/") for folder in folders]


def reach_hub(repo: str, seconds: float, revision: str | None = None) -> None:
    """Return only if the Hub answers for `repo` in time."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    def ask() -> None:
        # A small file: a mirror may fetch a large one whole before it answers.
        with contextlib.suppress(EntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(repo, "config.json", revision=revision), timeout=2 * seconds)

    _within(seconds, ask, f"the Hugging Face Hub, asked for {repo},")


def hub_file(repo: str, filenames: Sequence[str], seconds: float, revision: str | None = None) -> Path:
    """The first of `filenames` that the cache holds, or else the first that the Hub does."""
    from huggingface_hub import hf_hub_download

    for filename in filenames:
        if cached := cached_hub_file(repo, filename, revision):
            return cached
    reach_hub(repo, seconds, revision)
    failures = []
    for filename in filenames:
        try:
            return Path(hf_hub_download(repo, filename, revision=revision))
        except Exception as error:
            failures.append(f"the download of {repo}/{filename} {describe(error)}")
    raise Unavailable(failures[0])


def url_file(url: str, seconds: float) -> Path:
    """The file behind `url`, kept where torchvision and timm keep it."""
    parts = urlsplit(url)
    path = Path(torch.hub.get_dir(), "checkpoints", Path(parts.path).name)
    if path.exists():
        return path
    request = urllib.request.Request(url, method="HEAD", headers={"User-Agent": "torch.hub"})
    _within(seconds, lambda: urllib.request.urlopen(request, timeout=2 * seconds).close(), str(parts.hostname))
    hash_in_name = torch.hub.HASH_REGEX.search(path.name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_in_name[1] if hash_in_name else None, sys.stderr.isatty())
    except Exception as error:
        raise Unavailable(f"the download of {path.name} {describe(error)}") from error
    return path


def describe(error: BaseException) -> str:
    """How a request went wrong. The error's own text stays out, since it may quote a proxy's password."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if type(error).__name__ == "OfflineModeIsEnabled":
        return "is switched off by HF_HUB_OFFLINE"
    if type(error).__name__ == "GatedRepoError":
        return (
            "says that the model is gated: ask for access on its page there, and log in with `hf auth login` "
            "or by setting HF_TOKEN"
        )
    if status == 401 and type(error).__module__.startswith("huggingface_hub"):
        return "answered with HTTP 401: the name is wrong, or the model is private and needs `hf auth login`"
    if status:
        return f"answered with HTTP {status}"
    return f"failed ({getattr(error, 'strerror', None) or type(error).__name__})"


def _within(seconds: float, ask: Callable[[], object], server: str) -> None:
    # A sweep builds its model for each pass, and should wait for a silent server once.
    silence = Unavailable(f"{server} did not answer within {seconds:g} s")
    if time.monotonic() < _silent_until.get((server, seconds), 0):
        raise silence
    # A socket's timeout covers neither the name lookup nor retries. It only ends the thread, after this deadline.
    answer: Future[object] = Future()

    def run() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="hookrun-probe", daemon=True).start()
    try:
        answer.result(seconds)
    except TimeoutError:
        _silent_until[server, seconds] = time.monotonic() + _SILENCE_SECONDS
        raise silence from None
    except Exception as error:
        raise Unavailable(f"{server} {describe(error)}") from error
