"""Everything comes back as it was, old files keep opening, and bad ones never load."""

import copy
import inspect
import io
import json
import runpy
import signal
import subprocess
import sys
import zipfile
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import bmdp_fast as bf
from bmdp_fast.persistence import FORMAT, KINDS
from bmdp_fast.persistence.archive import MANIFEST

HERE = Path(__file__).parent
SPECIMENS = runpy.run_path(str(HERE / "specimens.py"))
OLD_FILES = sorted(HERE.glob("format_*/*.bmdp"))


@pytest.fixture(scope="module")
def specimens():
    return SPECIMENS["build"]()


@pytest.fixture
def again(tmp_path):
    def again(obj):
        bf.save(obj, tmp_path / "a.bmdp")
        return bf.load(tmp_path / "a.bmdp")

    return again


def state_of(item):
    """Return an object's fields, without those that it computes again when they are asked for."""
    fields = item._asdict() if isinstance(item, tuple) else vars(item)
    cached = {name for name in fields if type(vars(type(item)).get(name)) is cached_property}
    return {name: value for name, value in fields.items() if name not in cached}


def assert_same(ours, theirs, where="it"):
    """Compare all state, private or not, so that a field missing from the format is noticed."""
    if isinstance(ours, float | np.floating):
        np.testing.assert_equal(theirs, ours, where)
        return
    assert type(ours) is type(theirs), where
    if isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(theirs, ours, where, strict=True)
    elif sp.issparse(ours):
        assert_same(ours.toarray(), theirs.toarray(), where)
    elif isinstance(ours, pd.DataFrame):
        pd.testing.assert_frame_equal(theirs, ours, check_exact=True, obj=where)
    elif isinstance(ours, np.random.Generator | np.random.RandomState):
        assert copy.deepcopy(ours).bytes(40) == copy.deepcopy(theirs).bytes(40), where
    elif type(ours) is tuple:
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    elif type(ours).__module__.startswith("bmdp_fast"):
        assert_same(state_of(ours), state_of(theirs), where)
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys(), f"{where} has state that its format does not store"
        for name in ours:
            assert_same(ours[name], theirs[name], f"{where}.{name}")
    elif isinstance(ours, list | tuple):
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}.{at}")
    else:
        assert ours == theirs, where


@pytest.mark.parametrize("kind", KINDS)
def test_all_state_comes_back(specimens, again, kind):
    assert_same(specimens[kind], again(specimens[kind]), kind)


def test_state_that_the_format_lacks_is_noticed(specimens, again):
    decoder = copy.copy(specimens["LatentStateDecoder"])
    decoder.novelty_ = 1
    with pytest.raises(AssertionError, match="does not store"):
        assert_same(decoder, again(decoder))


@pytest.mark.parametrize(
    "kind", ["LatentStateDecoder", "RewardCompleter", "PreferenceCompleter", "PAMC"]
)
def test_every_parameter_is_stored(kind):
    names = set(inspect.signature(getattr(bf, kind)).parameters)
    stored = set(KINDS[kind].fields["parameters"].fields)
    # A PAMC with a table has no models to choose.
    assert names - stored == ({"regressor", "encoder"} if kind == "PAMC" else set())


def test_every_kind_has_a_file_in_todays_format():
    assert {path.stem for path in OLD_FILES if path.parent.name == f"format_{FORMAT}"} == set(KINDS)


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_files_open_for_good(path):
    expected = json.loads(path.with_name("answers.json").read_text())[path.stem]
    found = SPECIMENS["answers"](path.stem, bf.load(path))
    for name, values in expected.items():
        close = [pytest.approx(value) if isinstance(value, float) else value for value in values]
        assert found[name] == close, name


def test_a_policy_of_format_1_acts_and_has_an_interval():
    learned = bf.load(HERE / "format_1" / "LearnedPolicy.bmdp")
    low, high = learned.plan.held_out_interval
    assert low < learned.plan.held_out_value < high
    assert learned.act(["NA", "new"], step=1)[0] == learned.plan.act(["NA"], step=1)[0]
    assert learned.smoothed is None


def test_stored_estimators_go_on_learning():
    decoder = bf.load(HERE / "format_1" / "LatentStateDecoder.bmdp")
    labels = decoder.labels_
    decoder.partial_fit(bf.load(HERE / "format_1" / "Episodes.bmdp"))
    np.testing.assert_array_equal(decoder.labels_, labels)
    pamc = bf.load(HERE / "format_1" / "PAMC.bmdp")
    pamc.observe(*SPECIMENS["steps"](np.random.default_rng(1), 100))
    assert pamc.history["step"].iloc[-1] == 450
    assert pamc.predict(7, 3) == pytest.approx(8, abs=0.3)


@pytest.mark.parametrize("gate", ["blend", "threshold"])
def test_pamc_resumes_as_if_it_had_not_stopped(again, gate):
    rng = np.random.default_rng(0)
    steady = bf.PAMC(8, 4, refit_every=70, gate=gate, random_state=3)
    stopped = again(steady)
    for _ in range(8):
        batch = SPECIMENS["steps"](rng, 30)
        steady.observe(*batch)
        stopped.observe(*batch)
        stopped = again(stopped)
    assert_same(steady, stopped)


ids = st.lists(st.text(max_size=3), min_size=1) | st.lists(
    st.integers(-(2**63), 2**63 - 1), min_size=1
)


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(data=st.data(), ids=ids)
def test_any_log_comes_back(tmp_path_factory, data, ids):
    rows = data.draw(st.lists(st.lists(st.sampled_from(ids), min_size=1, max_size=4), max_size=4))
    actions = [row[1:] for row in rows] if data.draw(st.booleans()) else None
    log = bf.Episodes.from_arrays(rows, actions)
    path = tmp_path_factory.getbasetemp() / "log.bmdp"
    for obj in (log, bf.TransitionCounts.from_episodes(log)):
        bf.save(obj, path)
        assert_same(obj, bf.load(path))


def test_estimators_without_their_optional_parts(again):
    cells = np.argwhere(np.ones((4, 3)))
    for obj in (
        bf.LatentStateDecoder(3, method="spectral", memory_limit=np.inf),
        bf.RewardCompleter(action_features=np.eye(3)),
        bf.RewardCompleter(calibration_size=0, weight_power=0).fit(cells, np.zeros(12)),
        bf.RewardCompleter(solver="admm", rank=0).fit(cells[:1], [2.0]),
        bf.LatentStateDecoder(1).fit(bf.Episodes.from_arrays([0, 1, 0], n_contexts=3)),
        bf.TransitionCounts.from_transitions([1], None, [2], [2**40]),
    ):
        assert_same(obj, again(obj))
    features = again(bf.RewardCompleter(context_features=sp.eye_array(2))).context_features
    np.testing.assert_array_equal(features, np.eye(2))


@pytest.mark.parametrize("name", ["PCG64", "MT19937", "Philox", "SFC64"])
@pytest.mark.parametrize("wrap", [np.random.Generator, np.random.RandomState])
def test_a_generator_keeps_its_place(again, name, wrap):
    rng = wrap(getattr(np.random, name)(7))
    rng.normal(size=3)
    assert_same(rng, again(bf.LatentStateDecoder(random_state=rng)).random_state)


def test_one_object_gives_the_same_bytes_and_no_pickle(specimens, tmp_path):
    for name in ("a", "b"):
        bf.save(specimens["RewardCompleter"], tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    with np.load(tmp_path / "a", allow_pickle=False) as members:
        arrays = [members[name] for name in members if not name.endswith(".json")]
    assert {array.dtype.kind for array in arrays} == set("bif")


def test_what_cannot_be_stored_leaves_no_file(tmp_path):
    class Mine(bf.LatentStateDecoder):
        pass

    for obj in ([1], Mine()):
        with pytest.raises(TypeError, match="obj must be one of Episodes"):
            bf.save(obj, tmp_path / "a")
    with pytest.raises(TypeError, match=r"bonus is .* not code"):
        bf.save(bf.PAMC(2, 2, bonus=lambda *_: 0), tmp_path / "a")
    assert not list(tmp_path.iterdir())


def rewritten(kind, target, edit):
    """Copy a stored file with its manifest and members changed, and its checksums right."""
    with zipfile.ZipFile(HERE / f"format_{FORMAT}" / f"{kind}.bmdp") as source:
        members = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(members[MANIFEST])
    edit(manifest, members)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in (members | {MANIFEST: json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return target


def as_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("change", [{"format": FORMAT + 1}, {"kind": "Novelty"}])
def test_a_newer_file_asks_for_an_upgrade(tmp_path, change):
    with pytest.raises(ValueError, match="Upgrade bmdp_fast"):
        bf.load(rewritten("Episodes", tmp_path / "a", lambda manifest, _: manifest.update(change)))


def test_other_files_are_told_apart(tmp_path):
    np.savez(tmp_path / "a.npz", x=[1])
    (tmp_path / "b.csv").write_text("context\n1\n")
    for name in ("a.npz", "b.csv"):
        with pytest.raises(ValueError, match=r"not a file from bmdp_fast\.save"):
            bf.load(tmp_path / name)
    with pytest.raises(ValueError, match=r"bmdp_fast\.load"):
        bf.read_episodes(HERE / "format_1" / "Episodes.bmdp")


def test_a_damaged_file_never_loads_as_something_else(tmp_path):
    path = HERE / "format_1" / "BlockMDP.bmdp"
    whole, model, rng = path.read_bytes(), bf.load(path), np.random.default_rng(0)
    for at in rng.integers(4, len(whole), 150):
        (tmp_path / "a").write_bytes(whole[:at])
        with pytest.raises(ValueError, match="damaged or cut short"):
            bf.load(tmp_path / "a")
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
        (tmp_path / "a").write_bytes(flipped)
        try:
            loaded = bf.load(tmp_path / "a")
        except ValueError:
            continue
        assert_same(model, loaded)  # The zip format has bytes that mean nothing.


# Nothing else depends on their lengths.
FREE = "levels history coefficients edges action_features latest roots phi psi source"
CODES = "contexts actions sources targets decoding policy groups labels rows columns"


def corruptions(name, array):
    field = name.split(".")[-2]
    yield array.astype(object)
    if array.dtype.kind == "f":
        yield array.astype(np.complex128)
    if field not in FREE.split() and len(array):
        yield array[1:]
    no_codes = (
        "Completer.state.actions.npy",
        "Trajectories.actions.npy",
        "steps.actions.npy",
        "visits.actions.npy",
    )
    if field in CODES.split() and not name.endswith(no_codes):
        yield from (np.full_like(array, 12), np.full_like(array, -2))


@pytest.mark.parametrize("kind", KINDS)
def test_an_array_that_does_not_fit_the_others_is_refused(tmp_path, kind):
    with np.load(HERE / f"format_{FORMAT}" / f"{kind}.bmdp") as stored:
        arrays = {f"{name}.npy": stored[name] for name in stored if not name.endswith(".json")}
    for name, array in arrays.items():
        for wrong in corruptions(name, array):
            changed = {name: as_npy(wrong)}
            path = rewritten(kind, tmp_path / "a", lambda _, members, c=changed: members.update(c))
            with pytest.raises(ValueError, match="damaged"):
                bf.load(path)


def test_an_array_cannot_claim_more_memory_than_the_file_has(tmp_path):
    def inflate(_, members):
        name = "Episodes.offsets.npy"
        members[name] = members[name].replace(b"(21,), }" + b" " * 12, b"(21000000000000,), }")

    with pytest.raises(ValueError, match="not the array of numbers that it claims"):
        bf.load(rewritten("Episodes", tmp_path / "a", inflate))


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 1),
    ],
    ids=["killed", "no room"],
)
def test_an_interrupted_save_leaves_the_old_file_whole(tmp_path, fault, status):
    path = tmp_path / "a.bmdp"
    bf.save(bf.Episodes.from_arrays([1, 2]), path)
    code = (
        "import os, resource, signal, sys; from bmdp_fast import Episodes, save\n"
        f"log = Episodes.from_arrays(range(5000)); {fault}; save(log, sys.argv[1])"
    )
    run = subprocess.run([sys.executable, "-c", code, path], capture_output=True, check=False)
    assert run.returncode == status
    assert bf.load(path).n_transitions == 1
    if status == 1:
        assert b"File too large" in run.stderr
        assert list(tmp_path.iterdir()) == [path]
