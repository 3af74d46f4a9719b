"""Latent state decoding in Block MDPs and policy-aware reward completion.

Names load on first use, so importing the package does not import NumPy, Numba or scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bmdp_fast import plotting as plotting
    from bmdp_fast import theory as theory
    from bmdp_fast._support.warnings import NoStructureWarning as NoStructureWarning
    from bmdp_fast.completion import propensities as propensities
    from bmdp_fast.completion.audit import audit_rewards as audit_rewards
    from bmdp_fast.completion.completer import RewardCompleter as RewardCompleter
    from bmdp_fast.completion.convex.robust_pca import robust_pca as robust_pca
    from bmdp_fast.completion.preferences.completer import (
        PreferenceCompleter as PreferenceCompleter,
    )
    from bmdp_fast.data.counts import TransitionCounts as TransitionCounts
    from bmdp_fast.data.episodes import Episodes as Episodes
    from bmdp_fast.data.trajectories import Trajectories as Trajectories
    from bmdp_fast.decoding import spectral as spectral
    from bmdp_fast.decoding.decoder import LatentStateDecoder as LatentStateDecoder
    from bmdp_fast.decoding.matching import misclassification_rate as misclassification_rate
    from bmdp_fast.encoding.discretizers import KMeansDiscretizer as KMeansDiscretizer
    from bmdp_fast.encoding.discretizers import QuantileDiscretizer as QuantileDiscretizer
    from bmdp_fast.encoding.temporal import TemporalEncoder as TemporalEncoder
    from bmdp_fast.evaluation.checked_plans import plan as plan
    from bmdp_fast.evaluation.checked_plans import plan_many as plan_many
    from bmdp_fast.evaluation.estimates import estimate_value as estimate_value
    from bmdp_fast.experiments.sweep import sweep as sweep
    from bmdp_fast.io.readers import read_counts as read_counts
    from bmdp_fast.io.readers import read_episodes as read_episodes
    from bmdp_fast.io.readers import read_trajectories as read_trajectories
    from bmdp_fast.learning.offline.policy import learn_policy as learn_policy
    from bmdp_fast.learning.online.exploration import explore as explore
    from bmdp_fast.models import generators as generators
    from bmdp_fast.models.block_mdp import BlockMDP as BlockMDP
    from bmdp_fast.models.smoothed_mdp import SmoothedMDP as SmoothedMDP
    from bmdp_fast.models.tabular_mdp import TabularMDP as TabularMDP
    from bmdp_fast.persistence import load as load
    from bmdp_fast.persistence import save as save
    from bmdp_fast.planning.planner import evaluate_policy as evaluate_policy
    from bmdp_fast.shaping.pamc import PAMC as PAMC
    from bmdp_fast.shaping.relabel import relabel_rewards as relabel_rewards

__version__ = "0.3.0"

_HOMES = {
    "BlockMDP": "models.block_mdp",
    "Episodes": "data.episodes",
    "KMeansDiscretizer": "encoding.discretizers",
    "LatentStateDecoder": "decoding.decoder",
    "NoStructureWarning": "_support.warnings",
    "PAMC": "shaping.pamc",
    "PreferenceCompleter": "completion.preferences.completer",
    "QuantileDiscretizer": "encoding.discretizers",
    "RewardCompleter": "completion.completer",
    "SmoothedMDP": "models.smoothed_mdp",
    "TabularMDP": "models.tabular_mdp",
    "TemporalEncoder": "encoding.temporal",
    "Trajectories": "data.trajectories",
    "TransitionCounts": "data.counts",
    "audit_rewards": "completion.audit",
    "estimate_value": "evaluation.estimates",
    "evaluate_policy": "planning.planner",
    "explore": "learning.online.exploration",
    "learn_policy": "learning.offline.policy",
    "load": "persistence",
    "misclassification_rate": "decoding.matching",
    "plan": "evaluation.checked_plans",
    "plan_many": "evaluation.checked_plans",
    "read_counts": "io.readers",
    "read_episodes": "io.readers",
    "read_trajectories": "io.readers",
    "relabel_rewards": "shaping.relabel",
    "robust_pca": "completion.convex.robust_pca",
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
