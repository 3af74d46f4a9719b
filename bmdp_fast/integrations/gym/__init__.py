"""Gymnasium: a Block MDP as an environment, withheld and gated rewards, and a collector.

A step's reward counts as withheld if it is NaN, or if ``info["reward_revealed"]`` is false.

- `environments` has `BlockMDPEnv` and `WithholdRewards`, and `wrapper` has `GateRewards`.
- `collecting` logs a policy's episodes, and `online` learns a policy by exploring.
- `rollouts` plays the episodes for both, in a single or a vector environment.
- `spaces` reads what an environment returns: samples of its spaces, action masks and rewards.
"""

from bmdp_fast.integrations.gym.collecting import collect_episodes
from bmdp_fast.integrations.gym.environments import BlockMDPEnv, WithholdRewards
from bmdp_fast.integrations.gym.online import learn_online
from bmdp_fast.integrations.gym.wrapper import GateRewards

__all__ = [
    "BlockMDPEnv",
    "GateRewards",
    "WithholdRewards",
    "collect_episodes",
    "learn_online",
    "spaces",
    "wrapper",
]
