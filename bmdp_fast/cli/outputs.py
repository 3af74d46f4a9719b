"""A command's outputs, and refusing before any long work those that it should not write."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

INPUTS = ("log", "table", "context_features", "action_features")
OUTPUTS = ("output", "truth", "outliers", "save", "save_encoder", "plot")


class Default(str):
    """The name of an output that the user did not choose."""


def add_output(parser: argparse.ArgumentParser, name: str) -> None:
    """Declare a command's main output, and its default name."""
    parser.add_argument(
        "-o", "--output", metavar="FILE", default=Default(name), help=f"(default: {name})"
    )
    parser.set_defaults(usual_output=name)


def add_run_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    """Declare what every command that fits something takes."""
    add = parser.add_argument
    add_output(parser, output)
    add("--save", metavar="FILE", help="also store the whole result, for bmdp_fast.load")
    add("--plot", metavar="FILE", help="also draw the result")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--jobs", metavar="N", type=int, default=1, help="threads (default: 1)")
    add("--progress", action="store_true", help="show progress bars")


@contextmanager
def guarding(args: argparse.Namespace, kind: str = "result") -> Iterator[None]:
    """Check the outputs among `args` before a command runs, and stamp them after it.

    Only an output that has the default name, or lies in a folder that is read, gets a stamp. The
    next run then knows it from a file of the user's.
    """
    from bmdp_fast._support.atomic import resolve_target

    taken, folders = _inputs(args)
    watched = []
    for option in OUTPUTS:
        if not (name := getattr(args, option, None)):
            continue
        target, flag = resolve_target(Path(name).expanduser()), f"--{option.replace('_', '-')}"
        key = _identity(target)
        if key in taken and not target.is_char_device():
            raise ValueError(f"Writing {name} would replace {taken[key]}. Choose another {flag}.")
        taken[key] = f"the {flag}"
        if isinstance(name, Default):
            refuse_foreign(target, f"--output {name}")
        if target.name == args.usual_output or any(map(target.is_relative_to, folders)):
            watched.append(target)
    if getattr(args, "plot", None):
        from bmdp_fast.plotting.canvas import picture_format

        picture_format(Path(args.plot))
    with stamping(watched, kind):
        yield


def refuse_foreign(path: Path, option: str) -> None:
    """Refuse a default output that would replace a file which no command wrote."""
    from bmdp_fast._support.stamps import stamp_of

    if path.is_file() and stamp_of(path) is None:
        raise ValueError(
            f"{path} exists, and is not as this command left it. Choose another --output, or pass "
            f"{option} to replace it."
        )


@contextmanager
def stamping(paths: list[Path], kind: str) -> Iterator[None]:
    """Stamp those of the files that the block replaces, even if it then fails."""
    from bmdp_fast._support.stamps import stamp

    before = list(map(_version, paths))
    try:
        yield
    finally:
        for path, version in zip(paths, before, strict=True):
            if path.is_file() and _version(path) != version:
                with suppress(OSError):  # Without its stamp, a file is only kept the more safely.
                    stamp(path, kind)


def _inputs(args: argparse.Namespace) -> tuple[dict[object, str], list[Path]]:
    """Return the words for each file that a command reads, by identity, and the folders."""
    from bmdp_fast.tables.formats.files import as_path, is_minari, list_files

    files: dict[object, str] = {}
    folders = []
    for option in INPUTS:
        if not (name := getattr(args, option, None)):
            continue
        path, words = as_path(name), f"the {option.replace('_', ' ')}"
        if not path.is_dir():
            files[_identity(path)] = words
            continue
        folders.append(path.resolve())
        inside = path.rglob("*") if is_minari(path) else (file.path for file in list_files(path))
        files |= dict.fromkeys(map(_identity, inside), f"a file of {words}")
    return files, folders


def _identity(path: Path) -> object:
    """Return what all the names of one file share, through links and in any case of letters."""
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino


def _version(path: Path) -> object:
    return _identity(path), path.exists() and path.stat().st_mtime_ns
