"""Warnings that bear on the values. They are logged, and collected for the report."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hookrun.common.causes import Finding
from hookrun.common.messages import log

_collecting: ContextVar[tuple[list[Finding], bool]] = ContextVar("caveats")


@contextmanager
def collect_caveats(*, quiet: bool = False) -> Iterator[list[Finding]]:
    """Gives a list that receives this thread's `warn` calls. If `quiet`, logging them is left to the caller."""
    caveats: list[Finding] = []
    token = _collecting.set((caveats, quiet))
    try:
        yield caveats
    finally:
        _collecting.reset(token)


def warn(cause: str, detail: str, fix: str) -> None:
    """Log a warning, and add it to the caveats of the model, dataset or sample that is being loaded."""
    caveats, quiet = _collecting.get(([], False))
    if (finding := Finding(cause, detail, fix)) not in caveats:
        caveats.append(finding)
        if not quiet:
            log.warning("%s %s", detail, fix)
