"""PPO with invalid action masking (Huang and Ontanon 2020, https://arxiv.org/abs/2006.14171).

    python docs/examples/masked_ppo.py --env Taxi-v4

The env reports its valid actions in info["action_mask"], or from a method action_masks(). An invalid
action's logit is set so low that its probability is exactly 0. It is then never sampled, and
receives no gradient.

The update must use the mask that action selection used, or the probability ratio would compare two
different policies. So the mask is part of the observation. It then passes through the workers, the
rollout and the minibatches with it, and ppo.py's training loop needs no change.

With a Dict or Tuple of actions, the mask has the discrete dimensions in flattening order, and no
entry for a Box. The wrapper needs an ordinary env, and the actor reads the whole observation: a batched
simulator and --actor-keys are rejected.

To use the policy, wrap the env in the same way:

    policy = ppo.load("runs/NAME", kind=masked_ppo.Config)
    env = masked_ppo.ActionMaskWrapper(gym.make("Taxi-v4"))
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from torch import Tensor, nn

import ppo


class ActionMaskWrapper(gym.Wrapper):
    """Returns (observation, mask). The mask has the shape of the logits: [action dims, max(choices)]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        choices = np.array(ppo.Spaces(env).choices)
        if not choices.size:
            raise ppo.UsageError(f"masking needs a discrete action space, got {env.action_space}")
        self.is_action = np.arange(choices.max()) < choices[:, None]  # False for the padding
        self.mask = self.is_action.astype(np.int8)
        mask_space = gym.spaces.MultiBinary(self.mask.shape)
        self.observation_space = gym.spaces.Tuple([env.observation_space, mask_space])

    def read_mask(self, info: dict) -> np.ndarray:
        raw_mask = info.get("action_mask")
        if raw_mask is None:
            if not self.env.has_wrapper_attr("action_masks"):
                raise ppo.UsageError('the env has neither info["action_mask"] nor a method action_masks()')
            raw_mask = self.env.get_wrapper_attr("action_masks")()
        # The env's mask is one array, or a sequence with one array per action dimension.
        values = raw_mask.ravel() if isinstance(raw_mask, np.ndarray) else np.hstack(raw_mask)
        action_count = self.is_action.sum()
        if values.size != action_count or not np.isin(values, (0, 1)).all():
            raise ValueError(f"the action mask must have {action_count} values of 0 or 1, got {raw_mask}")
        mask = np.zeros(self.is_action.shape, np.int8)
        mask[self.is_action] = values
        if not mask.any(axis=1).all():
            raise ValueError("the action mask allows no action in a non-terminal state")
        return mask

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        observation, info = self.env.reset(seed=seed, options=options)
        self.mask = self.read_mask(info)
        return (observation, self.mask), info

    def step(self, action: np.ndarray | int) -> tuple:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):  # envs often have no mask for an episode's last state
            self.mask = self.read_mask(info)
        return (observation, self.mask), reward, terminated, truncated, info


class MaskedActor(ppo.Actor):
    def __init__(self, spaces: ppo.Spaces, config: ppo.Config) -> None:
        super().__init__(spaces, config)
        self.continuous_size = spaces.continuous_size
        self.raw_inputs = slice(self.continuous_size - self.head.size, None)  # the mask must stay 0 or 1, unnormalized

    def output(self, features: Tensor) -> Tensor:
        """The masked logits. Action selection and the loss both call this."""
        mask = nn.functional.pad(features[:, self.raw_inputs], (0, self.continuous_size), value=1)  # keeps the means
        is_invalid = mask <= 0.5
        return self.body(features).masked_fill(is_invalid, -1e30)  # -inf would make the entropy 0 * inf


class MaskedRun(ppo.Run):
    """Rejects what the wrapper cannot support. Its Tuple hides the env's Dict keys from ppo.py's own checks."""

    def build_envs(self, info_keys: Sequence[str], training_stack: ExitStack) -> None:
        if self.config.actor_keys:
            raise ppo.UsageError("this variant does not support --actor-keys")
        super().build_envs(info_keys, training_stack)
        if self.config.resume:
            return
        env_spaces = ppo.Spaces(ppo.SpacePair(self.envs.spaces.observation_space[0], self.envs.spaces.action_space))
        try:
            ppo.check_privileged_keys(env_spaces, self.config)
        except ppo.UsageError:
            keys = list(env_spaces.observation_space)
            raise ppo.UsageError(
                f"the actor would read the privileged state in {keys}: wrap the env to drop it"
            ) from None


@dataclass(kw_only=True)
class Config(ppo.Config):
    env: str | Callable[..., gym.Env] = "Taxi-v4"  # an env that reports an action mask
    total_timesteps: ppo.PositiveInt = ppo.ScalableInt(150_000)  # env steps to train for, summed over all envs
    ent_coef: ppo.NonNegativeFloat = 0.01  # coefficient of the entropy bonus, which encourages exploration

    wrapper_class = ActionMaskWrapper
    actor_class = MaskedActor
    run_class = MaskedRun


if __name__ == "__main__":
    ppo.main(kind=Config)
