"""The cache never runs the wrong code, and one that cannot be used costs only a compilation."""

import errno
import runpy
from pathlib import Path

import numba
import pytest

from bmdp_fast._kernels import jit
from bmdp_fast._kernels.jit import kernel


def double(value):
    return 2 * value


def hits(compiled):
    return sum(compiled.stats.cache_hits.values())


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("kept", [0, 100])
def test_a_damaged_cache_is_renewed(tmp_path, kept):
    assert kernel(double)(1) == 2
    (entry,) = tmp_path.rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:kept])
    assert kernel(double)(2) == 4
    assert (again := kernel(double))(3) == 6
    assert hits(again) == 1


def test_a_full_disk_does_not_stop_a_kernel(tmp_path, monkeypatch):
    def full(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert kernel(double)(4) == 8
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_signatures_that_are_saved_at_the_same_time_both_stay(monkeypatch):
    replace = Path.replace

    def overtaken(draft, path):
        monkeypatch.setattr(Path, "replace", replace)
        assert kernel(double)(0.25) == 0.5
        replace(draft, path)

    monkeypatch.setattr(Path, "replace", overtaken)
    assert kernel(double)(1) == 2
    later = kernel(double)
    assert (later(2), later(0.75), hits(later)) == (4, 1.5, 2)


def test_a_change_in_a_helper_s_helper_renews_the_kernel(tmp_path, monkeypatch):
    def run(constant):
        (tmp_path / "streams.py").write_text(f"CONSTANT = {constant}\n")
        monkeypatch.setattr("bmdp_fast._kernels.types.CONSTANT", constant, raising=False)
        jit._stamp.cache_clear()
        compiled = kernel(runpy.run_path(str(tmp_path / "caller.py"))["answer"])
        return compiled(), hits(compiled)

    monkeypatch.setattr(jit, "__file__", str(tmp_path / "jit.py"))
    (tmp_path / "types.py").write_text("from bmdp_fast._kernels.streams import CONSTANT\n")
    (tmp_path / "caller.py").write_text(
        f"from bmdp_fast._kernels.types import CONSTANT\n__name__ = {jit.__name__!r}\n"
        "def answer(): return CONSTANT\n"
    )
    assert [run(1), run(1), run(2)] == [(1, 0), (1, 1), (2, 0)]
    jit._stamp.cache_clear()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(jit, "__version__", "99"), (numba, "__version__", "99"), (numba.config, "BOUNDSCHECK", 2)],
)
def test_another_version_or_setting_compiles_afresh(monkeypatch, owner, name, value):
    kernel(double)(1)
    monkeypatch.setattr(owner, name, value)
    assert (again := kernel(double))(1) == 2
    assert hits(again) == 0


def test_kernels_import_their_helpers_in_the_way_that_the_stamp_follows():
    for path in Path(jit.__file__).parent.glob("*.py"):
        for line in path.read_text("utf-8").splitlines():
            if line.lstrip().startswith(("from bmdp_fast", "import bmdp_fast", "from .")):
                assert line.startswith("from bmdp_fast._kernels.") or path.name == "jit.py", path
