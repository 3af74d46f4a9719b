"""Compile every kernel ahead of its first use, as for an image or a cluster."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments."""
    parser.add_argument("--progress", action="store_true", help="show a progress bar")


def run(args: argparse.Namespace) -> None:
    """Rehearse each job, and say where the kernels went."""
    from bmdp_fast._kernels.counting import sort_keys
    from bmdp_fast.experiments.rehearsal import rehearse

    if (folder := sort_keys.stats.cache_path) is None:  # type: ignore[attr-defined]
        raise OSError("No folder for compiled kernels can be written. Set NUMBA_CACHE_DIR to one.")
    rehearse(args.progress)
    print(f"The compiled kernels are in {folder}.")
