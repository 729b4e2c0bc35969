"""The command line. No other package imports it."""

from headrace.cli.entry import main

__all__ = ["main"]
