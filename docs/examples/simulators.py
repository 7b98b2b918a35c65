"""Batched simulators: a wrapper for Isaac Lab and mjlab envs, and ALE's vector env.

    python ppo.py --env docs/examples/simulators.py:make_mjlab --num-envs 4096 --actor-keys actor --cuda
    python sac.py --env docs/examples/simulators.py:make_mjlab --num-envs 1024 --actor-keys actor --cuda \
        --env-kwargs task=Mjlab-Cartpole-Swingup action_bound=1
    python dqn.py --env docs/examples/simulators.py:make_atari --num-envs 16 --env-kwargs game=Breakout

make_atari needs `pip install -e ".[atari]"`. mjlab 1.6 needs Python below 3.14 and torch below 2.16, so run the
scripts as plain files in its own environment, after `pip install mjlab gymnasium matplotlib`.

For Isaac Lab, write a function of num_envs that launches the app and returns LabVectorEnv(gym.make(task, cfg=cfg)).
The scripts call it once and evaluate on the same simulator, unless --eval-env-kwargs asks for a second one.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch


class LabVectorEnv(gym.vector.VectorEnv):
    """An Isaac Lab or mjlab env as a Gymnasium vector env. It copies no tensor, since the scripts do.

    action_bound limits unbounded actions to [-action_bound, action_bound], which sac.py and ddpg.py require.
    """

    def __init__(self, env: Any, action_bound: float | None = None) -> None:
        self.env = env
        simulator = env.unwrapped  # gym.make's wrappers do not forward attributes
        self.num_envs = simulator.num_envs
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.is_finite_horizon = simulator.cfg.is_finite_horizon

        groups = convert_space(simulator.single_observation_space)
        # The scripts flatten a Dict, so a camera that is the only group is taken out of it, to reach the CNN.
        key, first_group = next(iter(groups.items()))
        self.image_key = key if len(groups) == 1 and len(first_group.shape or ()) >= 3 else None
        self.single_observation_space = first_group if self.image_key else groups
        self.single_action_space = convert_space(simulator.single_action_space)
        if action_bound is not None:
            self.single_action_space = bound_action_space(self.single_action_space, action_bound)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)

    def select_observation(self, groups: dict[str, Any]) -> Any:
        return groups[self.image_key] if self.image_key else groups

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        groups, _ = self.env.reset(seed=seed, options=options)
        return self.select_observation(groups), {}

    def step(self, actions: torch.Tensor) -> tuple:
        groups, reward, terminated, truncated, extras = self.env.step(actions)
        if self.is_finite_horizon:  # the time limit is part of the task, so no value is bootstrapped after it
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        # extras["log"] has means over the episodes that just ended, as in --track-info Episode_Reward/TERM.
        info = {**extras.get("log", {}), **extras}
        if "final_obs" in info:  # Isaac Lab with cfg.compute_final_obs = True
            info["final_obs"] = self.select_observation(info["final_obs"])
        return self.select_observation(groups), reward, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()


def convert_space(space: Any) -> Any:
    """Convert mjlab's own Dict and Box classes. Isaac Lab's spaces are already Gymnasium's."""
    if isinstance(space, gym.Space):
        return space
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: convert_space(subspace) for key, subspace in space.spaces.items()})
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=space.dtype)


def bound_action_space(space: gym.Space, action_bound: float) -> gym.spaces.Box:
    """Replace the infinite bounds of a Box, and keep the finite ones."""
    if not isinstance(space, gym.spaces.Box) or not 0 < action_bound < np.inf:
        raise ValueError(f"expected a Box and a finite action_bound > 0, got {space} and action_bound={action_bound}")
    low = np.where(space.bounded_below, space.low, -action_bound)
    high = np.where(space.bounded_above, space.high, action_bound)
    return gym.spaces.Box(low, high)


def make_mjlab(
    num_envs: int,
    task: str = "Mjlab-Cartpole-Balance",
    device: str | None = None,
    action_bound: float | None = None,
    episode_seconds: float | None = None,
) -> LabVectorEnv:
    """A registered mjlab task. `device` is the simulator's, and defaults to the GPU if there is one."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import list_tasks, load_env_cfg

    if task not in list_tasks():
        raise gym.error.NameNotFound(f"task={task} is not one of {', '.join(list_tasks())}")
    cfg = load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    cfg.episode_length_s = episode_seconds or cfg.episode_length_s
    device = device or ("cuda:0" if torch.cuda.is_available() else "cpu")
    return LabVectorEnv(ManagerBasedRlEnv(cfg, device), action_bound)


def make_atari(num_envs: int, game: str = "Pong", **kwargs: Any) -> gym.vector.VectorEnv:
    """ALE/GAME-v5 in ALE's threaded vector env: four stacked 84 x 84 frames. kwargs go to AtariVectorEnv.

    ALE clips rewards to [-1, 1] by default. Without that, the reported returns are game scores.
    """
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    kwargs.setdefault("reward_clipping", False)
    return gym.make_vec(f"ALE/{game}-v5", num_envs, "vector_entry_point", **kwargs)
