"""What a new process waits for before its first result."""

import os
import subprocess
import sys
import tempfile

from .sizing import best_time, sizes


def command(*arguments: str, **environment: str) -> None:
    subprocess.run(
        [sys.executable, "-m", "bmdp_fast", *arguments],
        env=os.environ | environment,
        check=True,
        capture_output=True,
    )


class Start:
    def timeraw_import(self) -> str:
        return "import bmdp_fast"

    def time_help(self) -> None:
        command("--help")


class DecodeCommand:
    """`bmdp-fast decode` with its model check, on 1,000 contexts and 40,000 transitions."""

    params = (sizes("cached", "not compiled"),)
    param_names = ("kernels",)

    def track_seconds(self, kernels: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            command("simulate", "-o", f"{folder}/log.csv")
            decode = "decode", f"{folder}/log.csv", "-o", f"{folder}/labels.csv"
            if kernels == "cached":
                return best_time(lambda: command(*decode))
            return best_time(lambda: command(*decode, NUMBA_CACHE_DIR=folder), 1)
