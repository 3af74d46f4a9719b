"""Storing results in one versioned archive that holds no pickle.

`archive` is the container, `fields` says how a value is written and checked, and `values`,
`columns`, `regression`, `estimators`, `shaping`, `encoders` and `policies` list the fields of each
kind. `options` stores an estimator's parameters. A released format never changes: to store more,
raise `FORMAT`, mark the new fields as `Added`, and add files of the new format to
tests/persistence.
"""

import os
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

from bmdp_fast import __version__
from bmdp_fast._support.atomic import replacing
from bmdp_fast.persistence import encoders, estimators, policies, shaping, values
from bmdp_fast.persistence.archive import FORMAT, Archive
from bmdp_fast.tables.formats.files import as_path

__all__ = ["load", "save"]

KINDS = {
    "Episodes": values.EPISODES,
    "Trajectories": values.TRAJECTORIES,
    "TransitionCounts": values.COUNTS,
    "BlockMDP": values.BLOCK_MDP,
    "TabularMDP": values.TABULAR_MDP,
    "SmoothedMDP": values.SMOOTHED_MDP,
    "ValueEstimate": values.VALUE_ESTIMATE,
    "Plan": values.PLAN,
    "LearnedPolicy": policies.LEARNED_POLICY,
    "LatentStateDecoder": estimators.DECODER,
    "RewardCompleter": estimators.COMPLETER,
    "PreferenceCompleter": estimators.PREFERENCE_COMPLETER,
    "PAMC": shaping.TABLE,
    "FeaturePAMC": shaping.ON_FEATURES,
    "KMeansDiscretizer": encoders.KMEANS_DISCRETIZER,
    "QuantileDiscretizer": encoders.QUANTILE_DISCRETIZER,
    "TemporalEncoder": encoders.TEMPORAL,
}
_DAMAGE = (
    *(ValueError, TypeError, LookupError, OverflowError, EOFError, RuntimeError, SyntaxError),
    *(OSError, TokenError, zipfile.BadZipFile, zlib.error),
)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Store an object in a file, which replaces any old one only once it is whole.

    Parameters
    ----------
    obj : object
        A log, TransitionCounts, a model, LatentStateDecoder, a completer, PAMC, an
        encoder, a plan, or the result of `learn_policy` or `estimate_value`.
    path : path
        Used as it is; ``.bmdp`` is the usual extension.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import bmdp_fast as bf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "log.bmdp")
    ...     save(bf.Episodes.from_arrays([["a", "b", "a"]]), file)
    ...     load(file)
    Episodes(1 episodes, 2 transitions, 2 contexts, 1 actions)
    """
    name = next((name for name, kind in KINDS.items() if kind.holds(obj)), None)
    if name is None:
        raise TypeError(
            f"obj must be one of {', '.join(KINDS)}; got {type(obj).__name__}. "
            "The call is save(obj, path)."
        )
    with replacing(as_path(path)) as file, Archive(file, "w") as archive:
        content = KINDS[name].dump(obj, archive, name)
        about = {"bmdp_fast": __version__, "format": FORMAT, "kind": name}
        archive.write_manifest(about | {"content": content})


def load(path: str | os.PathLike[str]) -> Any:
    """Return the object that `save` stored, with this or any earlier version.

    Nothing in the file is run, and every array is checked. A file that is damaged, or in a format
    newer than this version knows, raises ValueError.

    Examples
    --------
    >>> import tempfile
    >>> import bmdp_fast as bf
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(bf.BlockMDP([[1.0]], [0, 0]), f"{folder}/model.bmdp")
    ...     load(f"{folder}/model.bmdp").emissions
    array([0.5, 0.5])
    """
    source = as_path(path)
    with source.open("rb") as file:
        foreign = f"{source} is not a file from bmdp_fast.save. For a log, use read_episodes."
        if file.read(4) != b"PK\x03\x04":
            raise ValueError(foreign)
        try:
            with Archive(file, "r") as archive:
                manifest = archive.read_manifest()
                problem = foreign if manifest is None else _too_new(source, manifest)
                if manifest is not None and problem is None:
                    name, archive.format = manifest["kind"], manifest["format"]
                    return KINDS[name].load(manifest["content"], archive, name)
        except _DAMAGE as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            problem = f"{source} is damaged or cut short: {cause}."
    raise ValueError(problem)


def _too_new(source: object, manifest: dict[str, Any]) -> str | None:
    stored, kind = manifest["format"], manifest["kind"]
    if type(stored) is not int or stored < 1:
        raise ValueError(f"its format is {stored!r}")
    if stored <= FORMAT and kind in KINDS:
        return None
    return (
        f"{source} holds a {kind} in format {stored}, from bmdp_fast {manifest['bmdp_fast']}, "
        f"which version {__version__} cannot read. Upgrade bmdp_fast."
    )
