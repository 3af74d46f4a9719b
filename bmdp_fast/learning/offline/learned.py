"""The result of learning a policy from a log."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.frozen import Frozen
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast.encoding.layers import LayeredEncoder
from bmdp_fast.encoding.temporal import TemporalEncoder
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import SmoothedMDP
from bmdp_fast.planning.plans import Plan, stage_of, with_rounding
from bmdp_fast.tables.ids import as_contexts, lookup_asked, terminal_codes


class LearnedPolicy(Frozen):
    """What `learn_policy` returns. ``print(result)`` gives the report.

    Attributes
    ----------
    plan : Plan
        The policy, its promised and held-out values, and any `doubts`.
    model : BlockMDP
        The decoded model.
    smoothed : SmoothedMDP or None
        The model that the plan was made in, unless that was `model` itself.
    rewards : (n_contexts, n_actions) array
        The completed and gated rewards.
    summary : str
        The report's lines on the data, the states and the rewards.
    encoder : TemporalEncoder or None
        What turns observations into the contexts of `plan`, if the log held observations.
    """

    plan: Plan
    model: BlockMDP
    rewards: Floats
    summary: str
    smoothed: SmoothedMDP | None
    encoder: TemporalEncoder | LayeredEncoder | None = None

    def __init__(
        self,
        plan: Plan,
        model: BlockMDP,
        rewards: Floats,
        summary: str,
        smoothed: SmoothedMDP | None = None,
        encoder: TemporalEncoder | LayeredEncoder | None = None,
    ) -> None:
        self._set(plan=plan, model=model, rewards=rewards, summary=summary, smoothed=smoothed)
        self._set(encoder=encoder)

    def act(self, contexts: Any, step: int = 0) -> Array:
        """Return the action id for each context id, at the given step of a finite horizon.

        With an `encoder` it takes a batch of observations, and continuous actions come as a batch
        too. A context that the plan does not have gets the action that the plan takes in most
        others. So does a terminal one, in case the task goes on from there after all.
        """
        plan, ids = self.plan, self.plan.context_ids
        if self.encoder is not None:
            encoder: Any = self.encoder
            by_step = isinstance(encoder, LayeredEncoder)
            contexts = encoder(contexts, step) if by_step else encoder(contexts)
        codes = lookup_asked(ids, "contexts", as_contexts(ids, "contexts", contexts))
        stage, terminal = stage_of(plan, step), terminal_codes(ids, plan.terminal_contexts)
        choices = stage[codes]
        if (unknown := (codes < 0) | np.isin(codes, terminal)).any():
            choices = np.where(unknown, np.bincount(np.delete(stage, terminal)).argmax(), choices)
        if (rounding := getattr(self.encoder, "action_encoder_", None)) is not None:
            return rounding.centers_[choices]
        return plan.action_ids[choices]

    def to_frame(self) -> pd.DataFrame:
        """Return `Plan.to_frame`, with each context's state and the chosen action's reward.

        A continuous action is given by its code, and by its parts action_0, action_1 and so on.
        """
        frame = self.plan.to_frame()
        contexts = np.searchsorted(self.model.context_ids, frame["context"].to_numpy())
        actions = np.searchsorted(self.model.action_ids, frame["action"].to_numpy())
        at = frame.columns.get_loc("action") + 1
        frame.insert(at, "reward", self.rewards[contexts, actions])
        frame.insert(at, "state", self.model.decoding[contexts])
        if (rounding := getattr(self.encoder, "action_encoder_", None)) is not None:
            frame = frame.join(pd.DataFrame(rounding.centers_[actions]).add_prefix("action_"))
        return frame

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        return f"{self.summary}\n\n{self.plan}"

    def __repr__(self) -> str:
        return f"LearnedPolicy({self.model!r}, {self.plan!r})"


def with_encoder(
    learned: LearnedPolicy, encoder: TemporalEncoder | LayeredEncoder, note: str
) -> LearnedPolicy:
    """Return a policy for observations, from one for their codes. `note` joins the report."""
    log, _, rest = learned.summary.partition("\n")
    changes: dict[str, Any] = {"summary": f"{log}\n{note}\n{rest}", "encoder": encoder}
    changes["plan"] = with_rounding(learned.plan, getattr(encoder, "rounding_loss_", None))
    return LearnedPolicy(**(vars(learned) | changes))
