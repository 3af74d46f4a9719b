"""The ``bmdp-fast`` command.

Each command is a module with ``add_arguments(parser)`` and ``run(args)``, whose docstring is its
help. They import the numerical code inside `run`, which keeps ``--help`` quick.

- `decode`, `plan`, `complete`, `simulate`, `reproduce` and `compile` are the commands.
- `logs` declares the arguments that say how to read a log, and reads it.
- `outputs` declares the outputs, and refuses to write one that would destroy a user's file.
- `cluster` runs ``decode --scheduler`` on a Dask cluster.
"""

import argparse
import io
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any, NoReturn

from bmdp_fast import __version__
from bmdp_fast.cli.outputs import guarding

__all__ = ["main"]

COMMANDS = ("decode", "plan", "complete", "simulate", "reproduce", "compile")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _one_line(kind: str, message: object) -> None:
    print(f"bmdp-fast: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


class _Notes(logging.Handler):
    """Prints each message once, however many files or chunks give rise to it."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self.shown:
            self.shown.add(message)
            print(message, flush=True)

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in self.shown:
            self.shown.add(str(message))
            _one_line("warning", message)


@contextmanager
def _reporting() -> Iterator[None]:
    """Show the package's warnings and notes, a line each, in whatever the output can encode."""
    output = (
        sys.stdout
        if isinstance(sys.stdout, io.TextIOWrapper)
        else io.TextIOWrapper(io.BytesIO(), "ascii")
    )
    errors = output.errors
    output.reconfigure(errors="backslashreplace")
    logger, notes = logging.getLogger("bmdp_fast"), _Notes()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = notes.warn
            yield
    finally:
        logger.removeHandler(notes)
        logger.setLevel(level)
        with suppress(OSError):  # The reader of a pipe may have left.
            output.reconfigure(errors=errors)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    parser = _Parser(
        prog="bmdp-fast", description="Latent states, rewards and policies from logged episodes."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, writes="log" if name == "simulate" else "result")
    args = parser.parse_args(argv)
    try:
        # The output of reproduce is a folder, whose files it guards itself.
        with _reporting(), guarding(args, args.writes) if "usual_output" in args else nullcontext():
            args.run(args)
    except (ValueError, TypeError, OSError, ImportError, MemoryError, ArithmeticError) as error:
        _one_line("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
