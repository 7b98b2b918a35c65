"""Short runs of the variants in docs/examples."""

import importlib

import torch
from support import ROOT

import ddpg
import dqn
import ppo
import sac

# Each variant's script, and the Config fields that its short run needs.
VARIANTS = {
    "ae_ddpg": (ddpg, {"env_kwargs": {"max_episode_steps": 5}}),
    "bfloat16_ppo": (ppo, {"env": f"{ROOT}/docs/examples/pixels.py:drift", "update_epochs": 1}),
    "demonstrations_sac": (sac, {"env": "Pendulum-v1", "env_kwargs": {"max_episode_steps": 5}}),
    "her_sac": (sac, {}),
    "masked_ppo": (ppo, {"env_kwargs": {"max_episode_steps": 5}}),
    "multi_input_ppo": (ppo, {"update_epochs": 1}),
    "ppo_torchrun": (ppo, {"env_kwargs": {"max_episode_steps": 5}}),
    "primal_dual_ddpg": (ddpg, {}),
    "prioritized_dqn": (dqn, {"alpha": 0.7}),
    "recurrent_ppo": (ppo, {}),
    "rnd_ppo": (ppo, {"env_kwargs": {"max_episode_steps": 5}}),
}


def run_variant(name, *argv):
    script, _ = VARIANTS[name]
    variant = importlib.import_module(name)
    script.main(argv, variant.Config, getattr(variant, "train", script.train))


def record_step(script, replay, reward, terminated):
    """Record one step of envs with one feature and one action dimension. The arguments have a value per env."""
    terminated = torch.tensor(terminated)
    observation = torch.zeros(len(reward), 1) if replay.last_observation is None else replay.last_observation
    next_observation = observation + 1
    step = script.Step(
        reward=torch.tensor(reward, dtype=torch.float32),
        next_observation=next_observation,
        terminated=terminated,
        truncated=torch.zeros_like(terminated),
        observation=next_observation.masked_fill(terminated[:, None], 0),
        info={},
        done=terminated,
        done_index=terminated.nonzero()[:, 0],
    )
    replay.record(observation, torch.zeros_like(observation), step)
