"""The command line: arguments in, exit status out."""

from hookrun.cli.entry import main

__all__ = ["main"]
