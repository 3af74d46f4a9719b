"""Reading logs, counting them in chunks, and storing results."""

import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from asv_runner.benchmarks.mark import SkipNotImplemented

import bmdp_fast as bf

from .sizing import best_time, sizes

LENGTH = 50


def steps(n_rows: int, n_contexts: int, first_episode: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(first_episode)
    shape = n_rows // LENGTH, LENGTH - 1
    frame = bf.Episodes.from_arrays(
        rng.integers(n_contexts, size=(shape[0], LENGTH)),
        rng.integers(3, size=shape),
        rng.random(shape).round(3),
    ).to_frame()
    return frame.assign(episode=frame["episode"] + first_episode)


def traced_peak(call: Callable[[], object]) -> int:
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class InFolder:
    timeout = 600

    def make_folder(self) -> Path:
        self.folder = tempfile.TemporaryDirectory()
        return Path(self.folder.name)

    def teardown(self, *_: object) -> None:
        self.folder.cleanup()


class ReadEpisodes(InFolder):
    """A clean table of five columns and 50,000 contexts, against parsing alone."""

    params = (sizes(5000, 2_000_000), sizes("csv", "csv with text ids", "parquet"))
    param_names = ("n_rows", "file")

    def setup(self, n_rows: int, file: str) -> None:
        frame = steps(n_rows, 50_000)
        if "text" in file:
            frame["context"] = "page" + frame["context"].astype(str)
        self.path = self.make_folder() / f"log.{file.split()[0]}"
        (frame.to_parquet if file == "parquet" else frame.to_csv)(self.path, index=False)
        self.read = lambda: bf.read_episodes(self.path)
        self.read()

    def time_read(self, n_rows: int, file: str) -> None:
        self.read()

    def track_time_over_pandas(self, n_rows: int, file: str) -> float:
        """pandas only parses; it does not order, check or encode."""
        if file == "parquet":
            peer = best_time(lambda: pd.read_parquet(self.path, use_threads=False))
        else:
            peer = best_time(lambda: pd.read_csv(self.path))
        return best_time(self.read) / peer

    def track_time_over_pandas_to_codes(self, n_rows: int, file: str) -> float:
        """Against the shortest pandas code that gives ordered codes, with no checks."""

        def by_hand() -> None:
            parquet = file == "parquet"
            frame = (
                pd.read_parquet(self.path, use_threads=False) if parquet else pd.read_csv(self.path)
            )
            frame = frame.sort_values(["episode", "step"])
            for name in ("episode", "context", "action"):
                pd.factorize(frame[name], sort=True)

        return best_time(self.read) / best_time(by_hand)


class ChunkedCounting(InFolder):
    """A folder of Parquet files over 300 contexts, so that the counts themselves stay small."""

    params = (sizes(5000, 2_000_000, 20_000_000),)
    param_names = ("n_rows",)

    def setup(self, n_rows: int) -> None:
        self.path, part = self.make_folder(), min(n_rows // 2, 1_000_000)
        for first in range(0, n_rows, part):
            steps(part, 300, first // LENGTH).to_parquet(self.path / f"{first}.parquet")
        bf.read_counts(self.path / "0.parquet")

    def time_count(self, n_rows: int) -> None:
        bf.read_counts(self.path)

    def track_megabytes_in_chunks(self, n_rows: int) -> float:
        return traced_peak(lambda: bf.read_counts(self.path)) / 1e6

    def track_megabytes_whole(self, n_rows: int) -> float:
        return traced_peak(lambda: bf.read_episodes(self.path)) / 1e6

    def track_speedup_on_two_dask_threads(self, n_rows: int) -> float:
        try:
            import dask
        except ImportError:
            raise SkipNotImplemented("dask is not installed") from None
        from bmdp_fast.integrations.dask import count_transitions

        with dask.config.set(scheduler="threads", num_workers=2):
            assert count_transitions(self.path) == bf.read_counts(self.path)
            spread = best_time(lambda: count_transitions(self.path))
        return best_time(lambda: bf.read_counts(self.path)) / spread


class Storage(InFolder):
    params = (sizes(5000, 10_000_000),)
    param_names = ("n_rows",)

    def setup(self, n_rows: int) -> None:
        self.path = self.make_folder() / "log.bmdp"
        self.log = bf.Episodes.from_frame(steps(n_rows, 50_000))
        bf.save(self.log, self.path)

    def time_save(self, n_rows: int) -> None:
        bf.save(self.log, self.path)

    def time_load(self, n_rows: int) -> None:
        bf.load(self.path)
