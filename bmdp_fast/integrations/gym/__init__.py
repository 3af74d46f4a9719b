"""Gymnasium: a Block MDP as an environment, withheld and gated rewards, and a collector.

A step's reward counts as withheld if it is NaN, or if ``info["reward_revealed"]`` is false.
"""

from bmdp_fast.integrations.gym.collecting import collect_episodes
from bmdp_fast.integrations.gym.environments import BlockMDPEnv, WithholdRewards
from bmdp_fast.integrations.gym.online import learn_online
from bmdp_fast.integrations.gym.wrapper import GateRewards

__all__ = ["BlockMDPEnv", "GateRewards", "WithholdRewards", "collect_episodes", "learn_online"]
