"""Export a saved policy, with its observation normalization and action scaling, as a standalone model.

    python docs/examples/export.py runs/NAME --output policy.pt2

A .pt2 file is a torch.export program. A .onnx file is an ONNX model, which needs
`pip install -e ".[export]"`. Both map a batch of the env's observations to the env's actions, with
the deterministic policy:

    torch.export.load("policy.pt2").module()(torch.from_numpy(observations))
    onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": observations})[0]

A Box observation keeps its shape and dtype, and a Discrete one is int64. Flatten any other with
gymnasium.spaces.flatten. With --actor-keys, flatten a Dict of only those keys, in the order of the
observation space. The run holds its spaces, so no env or simulator is built.

For a Dict or Tuple of actions, the .pt2 program returns a dict or tuple of batches. The ONNX model has
one output per leaf space, with a name such as action.gear or action.0.
"""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from policy_loading import PolicyLoader, add_run_arguments
from torch import Tensor, nn

if TYPE_CHECKING:
    from ppo import Policy, Spaces


def get_input_space(spaces: "Spaces") -> gym.Space:
    """The observation space, without the keys that only the critic reads."""
    space = spaces.observation_space
    if not spaces.privileged_defaults:
        return space
    return gym.spaces.Dict([(key, item) for key, item in space.items() if key not in spaces.privileged_defaults])


class StandalonePolicy(nn.Module):
    """Policy.__call__ for a batch. torch.export traces the script's own encoding, normalization and decoding."""

    def __init__(self, policy: "Policy") -> None:
        super().__init__()
        if policy.is_recurrent:
            raise ValueError("cannot export a recurrent actor: its hidden state would have to be an input and output")
        self.policy = policy
        self.actor = policy.actor  # as a submodule, its weights are the program's parameters
        spaces = policy.spaces
        if spaces.privileged_defaults and spaces.actor_features is not None:
            # The input column of each encoded feature. The actor ignores a privileged one, so any column will do.
            input_index = np.zeros(spaces.shape, np.int64)
            input_index[spaces.actor_features] = np.arange(len(spaces.actor_features))
            self.input_index = nn.Buffer(torch.from_numpy(input_index))

    def encode_input(self, observation: Tensor) -> Tensor:
        spaces = self.policy.spaces
        if isinstance(spaces.observation_space, gym.spaces.Box | gym.spaces.Discrete):
            return spaces.encode_batch(observation)
        encoded = observation.to(getattr(torch, np.dtype(spaces.dtype).name))  # the caller has flattened it
        return encoded.index_select(1, self.input_index) if spaces.privileged_defaults else encoded

    def forward(self, observation: Tensor) -> Any:
        action = self.actor.act(self.policy.observe(self.encode_input(observation)), True)
        return self.policy.spaces.decode_batch(action)


def list_output_names(space: gym.Space, name: str = "action") -> list[str]:
    """One name per leaf of the action space, in flattening order."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return [name]
    items = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
    return [leaf_name for key, item in items for leaf_name in list_output_names(item, f"{name}.{key}")]


def stack_observations(space: gym.Space, observations: Sequence[object]) -> np.ndarray:
    """Convert an env's observations to the exported model's input. `space` is get_input_space()'s result."""
    if isinstance(space, gym.spaces.Box):
        return np.array(observations, space.dtype)
    if isinstance(space, gym.spaces.Discrete):
        return np.array(observations, np.int64)
    return np.array([gym.spaces.flatten(space, observation) for observation in observations])


def export_policy(policy: "Policy", path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise ValueError(f"--output must end in .pt2 or .onnx, got {path.name}")
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise ValueError("ONNX export needs two packages: pip install onnx onnxscript")
    model = StandalonePolicy(policy).eval().requires_grad_(False)
    space = get_input_space(policy.spaces)
    example = torch.from_numpy(stack_observations(space, [space.sample() for _ in range(3)]))
    model(example)  # fills Spaces.device_constants, which would otherwise cache the tracer's fake tensors
    dynamic_batch_size = [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(model, (example,), dynamic_shapes=dynamic_batch_size)

    path.parent.mkdir(parents=True, exist_ok=True)
    if suffix == ".pt2":
        torch.export.save(program, path)
    else:
        torch.onnx.export(
            program,
            f=path,
            input_names=["observation"],
            output_names=list_output_names(policy.spaces.action_space),
            external_data=False,
            verbose=False,
        )
    print(f"wrote {path}, which takes {example.dtype} of shape {['batch', *example.shape[1:]]}")
    if isinstance(space, gym.spaces.Dict):
        print(f"its input is the flattened keys {list(space)}, in that order")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_run_arguments(parser, env_help="the run's env; required only for a format 2 run of a custom env")
    parser.add_argument("--output", type=Path, default="policy.pt2", help="a .pt2 or .onnx file (default: policy.pt2)")
    args = parser.parse_args(argv)
    output_path = args.output.expanduser().absolute()
    try:
        export_policy(PolicyLoader(args).load_policy(), output_path)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
