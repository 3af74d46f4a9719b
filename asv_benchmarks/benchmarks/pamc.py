"""PAMC's cost in a loop, and what its gate gains."""

import time
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score

import bmdp_fast as bf
from bmdp_fast.experiments import pendulum, planning_agent

from .completion import peer_module, relative_error
from .sizing import sizes


def stream(task: str, shape: tuple[int, int], n_steps: int) -> tuple[np.ndarray, Any]:
    """Return a table, and uniform steps that reveal one reward in ten, with noise of 0.5."""
    rng = np.random.default_rng(0)
    true = planning_agent.draw_rewards(task, shape, rng)
    contexts, actions = rng.integers(shape, size=(n_steps, 2)).T
    rewards = true[contexts, actions] + 0.5 * rng.standard_normal(n_steps)
    return true, (contexts, actions, np.where(rng.random(n_steps) < 0.1, rewards, np.nan))


class Loop:
    """Twenty actions, and fifteen steps per cell."""

    params = (sizes(200, 10_000),)
    param_names = ("n_contexts",)

    def setup(self, n_contexts: int) -> None:
        _, self.steps = stream("rank 3", (n_contexts, 20), 300 * n_contexts)
        self.pamc = bf.PAMC(n_contexts, 20, refit_every=None, random_state=0)
        self.pamc.observe(*self.steps)
        self.pamc.refit()

    def time_observe_1000_single_steps(self, n_contexts: int) -> None:
        for step in zip(*(part[:1000] for part in self.steps), strict=True):
            self.pamc.observe(*step)

    def time_shape_a_batch_of_256(self, n_contexts: int) -> None:
        self.pamc.shaped_rewards(self.steps[0][:256], self.steps[1][:256])

    def time_refit(self, n_contexts: int) -> None:
        self.pamc.refit()

    def peakmem_refit(self, n_contexts: int) -> None:
        self.pamc.refit()


class Relabel:
    """An offline log of vector observations and continuous actions."""

    params = (sizes(2000, 200_000),)
    param_names = ("n_steps",)

    def setup(self, n_steps: int) -> None:
        rng = np.random.default_rng(0)
        observations, actions = rng.normal(size=(n_steps, 3)), rng.normal(size=(n_steps, 1))
        rewards = np.where(rng.random(n_steps) < 0.1, observations[:, 0] * actions[:, 0], np.nan)
        self.log = {"observations": observations, "actions": actions, "rewards": rewards}
        self.time_discretise_and_relabel(n_steps)

    def time_relabel_on_features(self, n_steps: int) -> None:
        bf.relabel_rewards(self.log, random_state=0)

    def time_discretise_and_relabel(self, n_steps: int) -> None:
        contexts = bf.KMeansDiscretizer(64, random_state=0).fit(self.log["observations"])
        actions = bf.QuantileDiscretizer(8).fit(self.log["actions"])
        bf.relabel_rewards(
            self.log, context_encoder=contexts, action_encoder=actions, random_state=0
        )


class RelabelControl:
    """Random steps that reveal one reward in ten. Boosting reads the same columns as PAMC."""

    params = (
        sizes(
            ("Pendulum-v1", 500),
            *((task, 20_000) for task in ("Pendulum-v1", "Hopper-v5", "HalfCheetah-v5")),
        ),
        ("PAMC", "boosting"),
    )
    param_names = ("task_steps", "method")

    def setup(self, case: tuple[str, int], method: str) -> None:
        if case[0] != "Pendulum-v1":
            peer_module("mujoco")
        env, steps = peer_module("gymnasium").make(case[0]), []
        env.action_space.seed(0)
        observation = env.reset(seed=0)[0]
        for _ in range(case[1]):
            following, reward, ended, cut, _ = env.step(action := env.action_space.sample())
            steps.append((observation, action, following, ended, reward))
            observation = env.reset()[0] if ended or cut else following
        *self.parts, self.true = map(np.array, zip(*steps, strict=True))

    def track_error_on_withheld_rewards(self, case: tuple[str, int], method: str) -> float:
        """Return the share of their variance that is left unexplained."""
        shown = np.random.default_rng(0).random(case[1]) < 0.1
        if method == "PAMC":
            keys = "observations", "actions", "next_observations", "terminals"
            log = dict(zip(keys, self.parts, strict=True))
            log["rewards"] = np.where(shown, self.true, np.nan)
            labels = bf.relabel_rewards(log, random_state=0)["rewards"]
        else:
            table, trees = (
                np.column_stack(self.parts),
                HistGradientBoostingRegressor(random_state=0),
            )
            labels = trees.fit(table[shown], self.true[shown]).predict(table)
        return 1 - r2_score(self.true[~shown], labels[~shown])


class Gate:
    """200 contexts, 20 actions and 60,000 steps."""

    params = (sizes("rank 3", "spikes", "full rank"),)
    param_names = ("task",)

    def track_error_over_averages(self, task: str) -> float:
        true, steps = stream(task, (200, 20), 60_000)
        errors = []
        for refit_every in (2000, None):
            pamc = bf.PAMC(200, 20, refit_every=refit_every, random_state=0)
            pamc.observe(*steps)
            errors.append(relative_error(pamc.predict(*np.indices(true.shape)), true))
        return errors[0] / errors[1]


class Agent:
    """A few seeds of the agent study's rank-3 task."""

    params = (sizes(1, 5),)
    param_names = ("n_seeds",)

    def track_speed_up(self, n_seeds: int) -> float:
        ratios = [
            planning_agent.steps_to_target(
                "rank 3", "tabular", seed, planning_agent.TaskSize(), optimism=4, prior=0.1
            )
            / planning_agent.steps_to_target(
                "rank 3", "pamc", seed, planning_agent.TaskSize(), optimism=8
            )
            for seed in range(n_seeds)
        ]
        return float(np.exp(np.log(ratios).mean()))


class ReplayOverhead:
    """DQN on Pendulum. The agents take turns, so that both meet the same load on the machine."""

    params = (sizes(400, 20_000),)
    param_names = ("n_steps",)
    timeout = 600

    def setup(self, n_steps: int) -> None:
        peer_module("stable_baselines3")
        peer_module("torch").set_num_threads(1)
        pendulum.make_agent("PAMC", 0).learn(min(n_steps, 2500))

    def track_time_over_plain_buffer(self, n_steps: int) -> float:
        agents = [pendulum.make_agent(method, 0) for method in ("PAMC", "zero-filling")]
        return ratio_of_times(agents, n_steps, 200)


def ratio_of_times(agents: list[Any], n_steps: int, turn: int) -> float:
    """Return the first agent's CPU time over the second's, as they learn in turns."""
    seconds = np.zeros(2)
    for _ in range(n_steps // turn):
        for position, each in enumerate(agents):
            start = time.process_time()
            each.learn(turn, reset_num_timesteps=False)
            seconds[position] += time.process_time() - start
    return float(seconds[0] / seconds[1])


class FeatureOverhead:
    """SAC with its defaults, and `PAMC()` with its own. HalfCheetah needs MuJoCo."""

    params = (sizes(("Pendulum-v1", 150, 0.5), ("HalfCheetah-v5", 10_000, 0.1)),)
    param_names = ("task_steps_reveal",)
    timeout = 1200

    def setup(self, case: tuple[str, int, float]) -> None:
        peer_module("stable_baselines3")
        peer_module("torch").set_num_threads(1)
        if case[0] != "Pendulum-v1":
            peer_module("mujoco")

    def track_time_over_plain_buffer(self, case: tuple[str, int, float]) -> float:
        import gymnasium
        from stable_baselines3 import SAC

        from bmdp_fast.integrations.gym import WithholdRewards
        from bmdp_fast.integrations.sb3 import GatedReplayBuffer

        (task, n_steps, reveal), options = case, {"pamc": bf.PAMC(random_state=0)}
        gated = {"replay_buffer_class": GatedReplayBuffer, "replay_buffer_kwargs": options}
        agents = [
            SAC("MlpPolicy", WithholdRewards(gymnasium.make(task), reveal), seed=0, **buffer)
            for buffer in (gated, {})
        ]
        return ratio_of_times(agents, n_steps, 50)
