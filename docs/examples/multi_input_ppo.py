"""PPO on a Dict of images and vectors, such as a camera image and a robot's joint angles.

    python docs/examples/multi_input_ppo.py --env docs/examples/multi_input_ppo.py:Signpost

ppo.py flattens a Dict into one vector, so an image in it loses its spatial structure. This encoder
splits the vector again, like Stable-Baselines3's CombinedExtractor. Each image goes through its own
CNN, and the other subspaces are concatenated with the resulting features. The actor and the critic
share the encoder. With --actor-keys, the critic has its own, which also reads the privileged keys.

The flat vector holds float32, so a rollout's images take four times the memory of uint8.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import ppo


class Signpost(gym.Env):
    """The image has a horizontal or a vertical bar. The rule says whether to report that or its opposite.

    An episode has 10 steps, and a correct action has a reward of 1. With either input alone, the
    expected return is 5.
    """

    def __init__(self) -> None:
        image_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8)
        self.observation_space = gym.spaces.Dict(picture=image_space, rule=gym.spaces.Box(-1, 1, (1,)))
        self.action_space = gym.spaces.Discrete(2)
        self.correct_action = 0
        self.step_count = 0

    def sample_observation(self) -> dict[str, np.ndarray]:
        is_vertical, is_inverted = self.np_random.integers(2, size=2)
        self.correct_action = int(is_vertical ^ is_inverted)
        top, left = self.np_random.integers(22, size=2)
        height, width = (14, 4) if is_vertical else (4, 14)
        image = np.zeros((36, 36, 1), np.uint8)
        image[top : top + height, left : left + width] = 255
        return {"picture": image, "rule": np.array([2 * is_inverted - 1], np.float32)}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action: int) -> tuple:
        reward = float(action == self.correct_action)
        self.step_count += 1
        return self.sample_observation(), reward, self.step_count == 10, False, {}


class ImageEncoder(nn.Module):
    """Reshapes a flattened image, and maps it to config.image_features features."""

    def __init__(self, spaces: ppo.Spaces, config: "Config") -> None:
        super().__init__()
        self.env_shape = spaces.observation_space.shape
        self.chw_shape = spaces.shape
        self.is_channels_last = spaces.layout.endswith("C")
        self.cnn = ppo.Encoder(spaces, config.norm_obs)
        # A bottleneck, because hundreds of image features would dominate a small vector input.
        self.narrow = nn.Linear(self.cnn.size, config.image_features)

    def forward(self, flat_image: Tensor) -> Tensor:
        image = flat_image.reshape(-1, *self.env_shape)
        if self.is_channels_last:
            image = image.movedim(-1, -3)
        return self.narrow(self.cnn(image.reshape(-1, *self.chw_shape)))


class MultiInputEncoder(nn.Module):
    """One encoder per leaf space: a CNN for an image, and the identity for a vector."""

    def __init__(self, spaces: ppo.Spaces, config: "Config", skipped_keys: Collection[str] = ()) -> None:
        super().__init__()
        space = spaces.observation_space
        if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            raise ppo.UsageError(f"this variant needs a Dict or a Tuple. Use ppo.py for {space}")
        self.encoders = nn.ModuleList()
        self.input_slices: list[slice] = []  # of the flat observation, one per encoder
        self.size = 0  # the number of output features
        self.is_pixel = np.zeros(spaces.shape, bool)
        start = 0
        for key, subspace in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            for leaf_space in ppo.get_leaf_spaces(subspace):
                leaf = ppo.Spaces(ppo.SpacePair(leaf_space, spaces.action_space))
                input_slice = slice(start, start + math.prod(leaf.shape))
                start = input_slice.stop
                self.is_pixel[input_slice] = bool(leaf.layout)
                if key not in skipped_keys:
                    self.encoders.append(ImageEncoder(leaf, config) if leaf.layout else nn.Identity())
                    self.input_slices.append(input_slice)
                    self.size += config.image_features if leaf.layout else leaf.shape[0]

    def forward(self, observation: Tensor) -> Tensor:
        pairs = zip(self.encoders, self.input_slices)
        return torch.cat([encoder(observation[:, input_slice]) for encoder, input_slice in pairs], 1)


class MultiInputActor(ppo.Actor):
    def __init__(self, spaces: ppo.Spaces, config: "Config") -> None:
        super().__init__(spaces, config)
        encoder = MultiInputEncoder(spaces, config, skipped_keys=spaces.privileged_defaults)
        self.encoder = encoder  # type: ignore[assignment]
        self.body = ppo.mlp(encoder.size, config.hidden, self.head.size, 0.01, config.steep_start)
        self.raw_inputs = encoder.is_pixel  # each CNN normalizes its own image


class MultiInputAgent(ppo.Agent):
    def __init__(self, spaces: ppo.Spaces, config: "Config") -> None:
        super().__init__(spaces, config)
        if self.is_asymmetric:  # the critic receives the flat observation, and not the actor's features
            encoder = MultiInputEncoder(spaces, config)
            self.critic = nn.Sequential(encoder, ppo.mlp(encoder.size, config.hidden, 1, 1.0, config.steep_start))


@dataclass(kw_only=True)
class Config(ppo.Config):
    env: str | Callable[..., gym.Env] = f"{__file__}:Signpost"  # an env with a Dict or Tuple observation
    total_timesteps: ppo.PositiveInt = ppo.ScalableInt(20_000)  # env steps to train for, summed over all envs
    num_steps: ppo.PositiveInt = 32  # steps per env in one rollout
    update_epochs: ppo.PositiveInt = 4  # epochs over each rollout
    gamma: ppo.Fraction = 0.9  # discount factor: a reward k steps ahead has weight gamma^k
    image_features: ppo.PositiveInt = 16  # size of each image's feature vector

    actor_class = MultiInputActor
    agent_class = MultiInputAgent


if __name__ == "__main__":
    ppo.main(kind=Config)
