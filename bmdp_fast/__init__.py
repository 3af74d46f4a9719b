"""Latent state decoding in Block MDPs and policy-aware reward completion.

Names load on first use, so importing the package does not import NumPy, Numba or scikit-learn.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0.dev0"

_HOMES = {
    "BlockMDP": "models.block_mdp",
    "Episodes": "data.episodes",
    "LatentStateDecoder": "decoding.decoder",
    "NoStructureWarning": "decoding.decoder",
    "PAMC": "learning.pamc",
    "RewardCompleter": "completion.completer",
    "TabularMDP": "models.tabular_mdp",
    "TransitionCounts": "data.counts",
    "audit_rewards": "completion.audit",
    "evaluate_policy": "models.planning",
    "explore": "learning.exploration",
    "learn_policy": "learning.policy",
    "load": "persistence",
    "misclassification_rate": "decoding.matching",
    "plan": "models.planning",
    "plan_many": "models.planning",
    "read_counts": "data.readers",
    "read_episodes": "data.readers",
    "robust_pca": "completion.robust_pca",
    "save": "persistence",
    "sweep": "experiments.sweep",
}
_MODULES = {
    "generators": "models.generators",
    "plotting": "plotting",
    "propensities": "completion.propensities",
    "spectral": "decoding.spectral",
    "theory": "theory",
}

__all__ = sorted(_HOMES | _MODULES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
