"""The command line: picks the command, and turns however it ends into one message and an exit status."""

import codecs
import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence

from hookrun.cli.arguments import ANALYSES, parse_arguments
from hookrun.common.messages import log, printable_lines, wrap
from hookrun.errors import HookrunError, explain

_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (by default the process's arguments), and return its exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A bare C locale claims ASCII, while its file names and terminal are UTF-8.
            encoding = "utf-8" if codecs.lookup(stream.encoding).name == "ascii" else None
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        with _logging_to_stderr():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except SystemExit as stop:  # argparse's way out after --help and --version
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        return _fail(f"error: {stop.code}", 1)
    except BrokenPipeError:
        # Python flushes once more on its way out, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt as interrupt:
        return _fail(str(interrupt) or "Interrupted.", _INTERRUPTED)
    except Exception as error:
        if os.environ.get("HOOKRUN_DEBUG", "0") not in ("", "0"):
            raise
        if isinstance(error, HookrunError):
            return _fail(f"error: {error}", error.exit_status)
        return _fail(f"error: {explain(error)}. HOOKRUN_DEBUG=1 shows the traceback.", 1)


def _dispatch(argv: list[str]) -> int:
    arguments = parse_arguments(argv)
    # Imported late: the commands that read a file need no Hydra, and the others need no h5py until they run.
    if arguments.command in ("show", "report"):
        from hookrun.cli import viewing

        return {"show": viewing.show, "report": viewing.report}[arguments.command](arguments)
    if arguments.command in ANALYSES:
        from hookrun.cli import analysing

        commands = {"compare": analysing.compare, "probe": analysing.probe, "export": analysing.export}
        return commands[arguments.command](arguments)
    from hookrun.cli import running

    return {"run": running.run, "verify": running.verify}.get(arguments.command, running.survey)(arguments)


def _fail(message: str, status: int) -> int:
    print(_for_stderr(message), file=sys.stderr)
    return status


def _for_stderr(message: str) -> str:
    """A terminal gets sentences broken between words. A log keeps each on one line, as does a command to be copied."""
    lines = printable_lines(message).split("\n")
    if sys.stderr.isatty():
        lines = [part for line in lines for part in ([line] if line.startswith(" ") else wrap(line, "", "  "))]
    return "\n".join(lines)


class _Notices(logging.Handler):
    """Prints log messages to standard error, each once, since every pass of a sweep may repeat it."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        notice = ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if notice not in self._said:
            self._said.add(notice)
            tqdm.write(_for_stderr(notice), file=sys.stderr)  # steps around a progress bar


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _Notices()
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
