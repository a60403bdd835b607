"""The command line: flags, the entry point, check mode and `samestep new`."""

from .entry import build_trainer, main

__all__ = ["build_trainer", "main"]
