"""Render a saved policy of any of the five scripts, in a window or to a GIF.

    python docs/examples/watch.py runs/NAME
    python docs/examples/watch.py runs/NAME --gif policy.gif

Opening a run never imports code that the run names. So name an edited copy or a variant with
--script, and an actor class that you passed to main() with --actor.

For a run on a batched simulator, pass an ordinary env with the same spaces as --env. If the run has
--actor-keys, that env needs only those keys.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np
from PIL import Image  # a dependency of matplotlib
from policy_loading import PolicyLoader, add_run_arguments

if TYPE_CHECKING:
    from ppo import Policy

GIF_FPS = 15  # approximate; a higher frame rate makes a large file


def run_episodes(policy: "Policy", env: gym.Env, episode_count: int, seed: int, max_steps: int) -> Iterator[None]:
    """Run the policy, and yield before each step so that the caller can render the env."""
    for episode_index in range(episode_count):
        observation, _ = env.reset(seed=seed + episode_index)
        policy.reset()  # clears a recurrent actor's hidden state
        episode_return = 0.0
        for _ in range(max_steps):
            yield
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            episode_return += np.asarray(reward).item()
            if terminated or truncated:
                break
        print(f"episode {episode_index + 1}: return {episode_return:.2f}")


def convert_to_uint8(frame: np.ndarray) -> np.ndarray:
    """Copy a frame. Floats are taken to be in [0, 1] unless one exceeds 1."""
    scale = 255 if frame.dtype.kind in "fb" and frame.max() <= 1 else 1
    return (frame.astype(float) * scale).round().clip(0, 255).astype(np.uint8)


def resize_image(image: Image.Image, longer_side: int) -> Image.Image:
    scale = longer_side / max(image.size)
    width = max(round(scale * image.width), 1)
    height = max(round(scale * image.height), 1)
    # Nearest-neighbor upscaling keeps the edges of a small grid sharp.
    resampling = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC
    return image.resize((width, height), resampling)


def write_gif(path: Path, env: gym.Env, steps: Iterator[None], longer_side: int) -> None:
    env_fps = env.metadata.get("render_fps", 30)
    stride = max(round(env_fps / GIF_FPS), 1)
    frames = []
    for step_index, _ in enumerate(steps):
        if step_index % stride == 0:
            pixels = convert_to_uint8(np.asarray(env.render()))
            frames.append(resize_image(Image.fromarray(pixels), longer_side))
    path.parent.mkdir(parents=True, exist_ok=True)
    frame_duration_ms = 1000 * stride / env_fps
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=frame_duration_ms, loop=0)
    print(f"wrote {path}")


def render_run(args: argparse.Namespace) -> None:
    render_mode = "rgb_array" if args.gif else "human"
    gif_path = args.gif and args.gif.expanduser().absolute()  # an env may call os.chdir
    loader = PolicyLoader(args)
    with loader.make_env(render_mode) as env:
        policy = loader.load_policy(env)
        if render_mode not in env.metadata.get("render_modes", ()):
            remedy = "" if gif_path else ": try --gif"
            raise ValueError(f"the env does not support render_mode={render_mode!r}{remedy}")
        steps = run_episodes(policy, env, args.episodes, args.seed, args.max_steps)
        if gif_path:
            write_gif(gif_path, env, steps, args.size)
        else:
            list(steps)  # with render_mode="human", env.step() updates the window


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_run_arguments(
        parser, env_help="the run's env; required unless it is a registered id. Never a batched simulator"
    )
    parser.add_argument("--gif", type=Path, help="write this file instead of opening a window")
    parser.add_argument("--episodes", type=int, default=3, help="number of episodes (default: 3)")
    parser.add_argument("--max-steps", type=int, default=1000, help="truncate episodes here (default: 1000)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the first episode (default: 0)")
    parser.add_argument("--size", type=int, default=300, help="the GIF's longer side, in pixels (default: 300)")
    args = parser.parse_args(argv)
    for name, minimum in {"episodes": 1, "max_steps": 1, "size": 1, "seed": 0}.items():
        if (value := getattr(args, name)) < minimum:
            parser.error(f"--{name.replace('_', '-')} must be at least {minimum}, got {value}")
    if args.gif and args.gif.suffix.lower() != ".gif":
        parser.error(f"--gif must end in .gif, got {args.gif.name}")
    try:
        render_run(args)
    except (OSError, ValueError, RuntimeError, gym.error.Error) as error:
        if "unexpected keyword argument 'render_mode'" in str(error):
            parser.error("to be rendered, the env's class or function must accept render_mode")
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
