"""Games: DQN where most rewards are withheld, and where they are truly sparse.

Needs stable-baselines3, minatar and minigrid. For the paper's game and budget, add ale-py and
opencv-python, and pass --withheld --sparse ALE/MontezumaRevenge-v5 --steps 10000000 --width 512.
"""

from collections.abc import Sequence
from typing import Any

import common
import gymnasium
import numpy as np
from agents import buffer_for, period, train
from stable_baselines3 import DQN
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv

import bmdp_fast as bf
from bmdp_fast.integrations.gym import WithholdRewards

ENCODED = ["PAMC, encoder", "PAMC, encoder, RND"]
WITHHELD = [*common.METHODS, *ENCODED]
# Nothing is left to fill in. "Replacing" puts estimates in the revealed rewards' place.
SPARSE = [common.RANDOM, "full rewards", "RND", "PAMC", "PAMC, RND", "PAMC, replacing"]
N_ENVS = 8  # And so eight steps per update.
REFIT_EVERY = 5000  # As in the paper. The encoder is fitted to as many random steps.
MOST_STORED = 200_000


class RNDBuffer(ReplayBuffer):
    """Add RND's bonus alone: that of a PAMC which sees none of the rewards."""

    def __init__(self, *args: Any, seed: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.blind = bf.PAMC(bonus="rnd", refit_every=None, random_state=seed)

    def add(self, before: Any, after: Any, actions: Any, rewards: Any, *rest: Any) -> None:
        if not self.blind.n_steps:  # Two made-up rewards give the bonus a scale: at most 0.025.
            self.blind.observe(after[:2], actions[:2], [0, 0.1])
        bonuses = self.blind.shaped_rewards(after, actions, revealed=np.zeros(len(after)))
        self.blind.observe(after, actions, np.full(len(after), np.nan))
        super().add(before, after, actions, rewards + bonuses, *rest)


def make(name: str, scoring: bool = False) -> gymnasium.Env:
    if name.startswith("ALE/"):
        env = gymnasium.make(f"ale_py:{name}", frameskip=1)
        return AtariWrapper(env, terminal_on_life_loss=not scoring, clip_reward=not scoring)
    if name.startswith("MiniGrid"):
        env = gymnasium.wrappers.FilterObservation(gymnasium.make(f"minigrid:{name}"), ["image"])
    elif name.startswith("MinAtar/"):
        from minatar.gym import register_envs

        if name not in gymnasium.registry:
            register_envs()
        env = gymnasium.make(name, max_episode_steps=1000, disable_env_checker=True)
    else:
        env = gymnasium.make(name)
    return gymnasium.wrappers.FlattenObservation(env)


def learn_encoder(env: gymnasium.Env, steps: int, seed: int) -> bf.TemporalEncoder:
    """Fit an encoder to random play, without its rewards."""
    log = common.play(env, steps, seed)
    rows = np.split(np.arange(steps), 1 + np.flatnonzero((log["terminals"] | log["timeouts"])[:-1]))
    seen = [
        np.concatenate([log["observations"][r], log["next_observations"][r[-1:]]]) for r in rows
    ]
    episodes = bf.Trajectories(seen, [log["actions"][r] for r in rows])
    return bf.TemporalEncoder(64, random_state=seed).fit(episodes)


def trial(
    method: str, seed: int, env: str, reveal: float, steps: int, width: int, episodes: int
) -> dict[str, float]:
    if method == common.RANDOM:
        return {"score": common.random_return(make(env, scoring=True), episodes, seed)}
    refit_every = period(steps, REFIT_EVERY)
    options: dict[str, Any] = {"keep_revealed": False} if "replacing" in method else {}
    if "encoder" in method:
        options["encoder"] = learn_encoder(make(env), refit_every, seed).transform
    if "RND" in method:
        options["bonus"] = "rnd"
    buffer = buffer_for(method, seed, refit_every, **options)
    if method == "RND":
        buffer = {"replay_buffer_class": RNDBuffer, "replay_buffer_kwargs": {"seed": seed}}
    reveal = 1 if method == "full rewards" else reveal
    agent = DQN(
        "CnnPolicy" if env.startswith("ALE/") else "MlpPolicy",
        DummyVecEnv([lambda: WithholdRewards(make(env), reveal)] * N_ENVS),
        **{"learning_rate": 1e-3, "gamma": 0.9, "batch_size": 128, "train_freq": 1},
        **{"target_update_interval": 500, "exploration_fraction": 0.5},
        buffer_size=min(steps, MOST_STORED),
        learning_starts=refit_every,
        policy_kwargs={"net_arch": [width] * 2},
        seed=seed,
        **buffer,
    )
    r2 = train(agent, steps)
    # One action in twenty stays random, since a greedy policy can walk into a wall for ever.
    score = common.true_return(lambda seen: int(agent.predict(seen)[0]), make(env, True), episodes)
    return {"score": score, "r2": r2}


def main(argv: Sequence[str] | None = None) -> None:
    parser = common.parser(
        __doc__, list(dict.fromkeys(WITHHELD + SPARSE)), steps=30_000, reveal=0.05
    )
    add = parser.add_argument
    add("--withheld", nargs="*", default=["MinAtar/Breakout-v1"], help="games that hide rewards")
    add("--sparse", nargs="*", default=["MiniGrid-DoorKey-5x5-v0"], help="games that show all")
    args = parser.parse_args(argv)
    withheld, sparse = vars(args).pop("withheld"), vars(args).pop("sparse")
    cases = [{"env": [env], "method": WITHHELD} for env in withheld]
    cases += [{"env": [env], "method": SPARSE, "reveal": [1]} for env in sparse]
    common.run("games", trial, args, cases)


if __name__ == "__main__":
    main()
