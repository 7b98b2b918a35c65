"""SAC with hindsight experience replay (HER; Andrychowicz et al. 2017, https://arxiv.org/abs/1707.01495).

    python docs/examples/her_sac.py --env docs/examples/her_sac.py:Reach --total-timesteps 5000

With a sparse reward for reaching a goal, an untrained policy gets no learning signal. But every
episode achieves some goal. So each transition is also stored relabeled: with a goal that its episode
achieved later (the paper's "future" strategy), and with the reward for that goal. SAC is off-policy,
so it can learn from these transitions too.

The env follows Gymnasium-Robotics' GoalEnv: a Dict observation with achieved_goal and desired_goal,
and a method compute_reward(), which receives an empty info here. After
`pip install -e ".[robotics]"`, try --env gymnasium_robotics:FetchReach-v4. A batched simulator has no
single env to compute the rewards with, so it is rejected.
"""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import sac


class Reach(gym.Env):
    """Move a point in a cube for 30 steps. The reward is 0 within 0.1 of the goal, and otherwise -1."""

    def __init__(self) -> None:
        cube = gym.spaces.Box(-1, 1, (3,))
        self.observation_space = gym.spaces.Dict(achieved_goal=cube, desired_goal=cube)
        self.action_space = gym.spaces.Box(-1, 1, (3,))
        self.position = np.zeros(3, np.float32)
        self.goal = np.zeros(3, np.float32)
        self.step_count = 0

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: dict) -> np.ndarray:
        distance = np.linalg.norm(achieved_goal - desired_goal, axis=-1)
        return -(distance > 0.1).astype(float)

    def get_observation(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.position, "desired_goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-0.8, 0.8, (2, 3)).astype(np.float32)
        self.step_count = 0
        return self.get_observation(), {}

    def step(self, action: np.ndarray) -> tuple:
        self.position = (self.position + 0.15 * action).clip(-1, 1)
        self.step_count += 1
        reward = self.compute_reward(self.position, self.goal, {})
        return self.get_observation(), reward, False, self.step_count == 30, {"is_success": reward == 0}


class HindsightReplayBuffer(sac.ReplayBuffer):
    """Also stores each episode with relabeled goals. A separate env computes their rewards."""

    config: "Config"

    def __init__(self, spaces: sac.Spaces, config: "Config") -> None:
        if config.n_step != 1:
            raise sac.UsageError(f"--n-step must be 1, got {config.n_step}: later actions were for another goal")
        if sac.is_batched_simulator(config.env):
            raise sac.UsageError(
                "relabeling needs an ordinary env's compute_reward(), but --env is a batched simulator"
            )
        super().__init__(spaces, config)
        with sac.make_env(config, config.num_envs) as env:
            compute_reward = getattr(env.unwrapped, "compute_reward", None)
            self.compute_terminated = getattr(env.unwrapped, "compute_terminated", None)  # optional
        space = spaces.observation_space
        keys = list(space) if isinstance(space, gym.spaces.Dict) else []
        if "achieved_goal" not in keys or "desired_goal" not in keys or compute_reward is None:
            raise sac.UsageError("the env must observe achieved_goal and desired_goal, and define compute_reward()")
        self.compute_reward = compute_reward
        feature_keys = np.repeat(keys, [gym.spaces.flatdim(space[key]) for key in keys])
        self.achieved_goal = find_slice(feature_keys == "achieved_goal")  # of the flattened observation
        self.desired_goal = find_slice(feature_keys == "desired_goal")
        self.recent_steps: list[sac.Batch] = []  # [envs, ...] each, back to the start of the longest episode
        self.episode_lengths = np.zeros(config.num_envs, int)

    def record(self, observation: Tensor, action: Tensor, step: sac.Step, **extra: Tensor) -> None:
        super().record(observation, action, step, **extra)
        if not self.config.goals:
            return
        rows = dict(observation=observation, action=action, next_observation=step.next_observation)
        self.recent_steps.append(rows | {"terminated": step.terminated})
        self.episode_lengths += 1
        if step.done_index.numel():
            for env_index in step.done_index.tolist():
                steps = self.recent_steps[-self.episode_lengths[env_index] :]
                episode = {name: torch.stack([rows[name][env_index] for rows in steps]) for name in steps[0]}
                self.store(**self.relabel_episode(episode))
                self.episode_lengths[env_index] = 0
            del self.recent_steps[: len(self.recent_steps) - self.episode_lengths.max()]

    def relabel_episode(self, episode: sac.Batch) -> sac.Batch:
        """Return config.goals copies of each transition, with goals achieved at that step or later."""
        step_count = len(episode["action"])
        step_index = torch.arange(step_count).repeat_interleave(self.config.goals)
        future_index = step_index + (torch.rand(len(step_index)) * (step_count - step_index)).long()
        achieved_goals = episode["next_observation"][:, self.achieved_goal]
        rows = {name: column[step_index] for name, column in episode.items()}
        for name in "observation", "next_observation":
            rows[name][:, self.desired_goal] = achieved_goals[future_index]

        # The env's methods run on the host, on one pair of goals at a time: not every env vectorizes them.
        host_goals = sac.to_host(achieved_goals)
        goal_pairs = list(zip(host_goals[step_index.numpy()], host_goals[future_index.numpy()]))
        rows["reward"] = torch.tensor([sac.to_float(self.compute_reward(*pair, {})) for pair in goal_pairs])
        if self.compute_terminated:  # termination may depend on the goal too
            rows["terminated"] = torch.tensor([bool(self.compute_terminated(*pair, {})) for pair in goal_pairs])
        return rows | {"discount": torch.full_like(rows["reward"], self.config.gamma)}


def find_slice(mask: np.ndarray) -> slice:
    """The slice of a mask whose True entries are contiguous."""
    index = np.flatnonzero(mask).tolist()
    return slice(index[0], index[-1] + 1)


@dataclass(kw_only=True)
class Config(sac.Config):
    env: str | Callable[..., gym.Env] = f"{__file__}:Reach"  # a goal-conditioned env
    total_timesteps: sac.PositiveInt = sac.ScalableInt(10_000)  # env steps to train for, summed over all envs
    gamma: sac.Fraction = 0.95  # discount factor: a reward k steps ahead has weight gamma^k
    n_step: sac.PositiveInt = 1  # must be 1: the later actions were selected for another goal
    alpha: sac.PositiveFloat = 0.1  # initial temperature; a short run has no time to lower it from 1
    track_info: tuple[str, ...] = ("is_success",)  # info keys to log per episode
    goals: sac.NonNegativeInt = 4  # relabeled copies of each transition (HER's k); 0 is plain SAC

    replay_class = HindsightReplayBuffer


if __name__ == "__main__":
    sac.main(kind=Config)
