"""Turning a table with a row a context into episodes."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.ids import encode


def frame_episodes(frame: pd.DataFrame, *, terminal_contexts: Any = None) -> Episodes:
    """Build episodes from the columns episode, context and, if present, step, action and reward."""
    episode_ids, episode = encode("episode", frame["episode"])
    keys = (frame["step"], episode) if "step" in frame else (episode,)
    frame = frame.iloc[np.lexsort(keys)]
    offsets = np.concatenate([[0], np.cumsum(np.bincount(episode))])
    context_ids, contexts = encode("context", frame["context"])
    moves = frame.iloc[np.delete(np.arange(len(frame)), offsets[1:] - 1)]
    action_ids, actions = encode("action", moves["action"]) if "action" in frame else (None, None)
    return Episodes._from_codes(
        contexts=contexts,
        offsets=offsets,
        context_ids=context_ids,
        actions=actions,
        action_ids=action_ids,
        rewards=moves["reward"].to_numpy(float, copy=True) if "reward" in frame else None,
        terminal_contexts=terminal_contexts,
        episode_ids=episode_ids,
    )


def frame_counts(frame: pd.DataFrame) -> TransitionCounts:
    """Count the transitions of a table."""
    return TransitionCounts.from_episodes(frame_episodes(frame))
