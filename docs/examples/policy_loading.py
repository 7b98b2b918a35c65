"""Load the policy of any script's run from a command line. watch.py and export.py share this.

Opening a run never imports code that the run names. So the user names an edited copy or a variant
with --script, and a custom actor class with --actor.
"""

import argparse
import importlib.util
import inspect
import json
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import gymnasium as gym

if TYPE_CHECKING:
    from ppo import Policy

SCRIPTS = ("a2c_multiprocess", "ppo", "dqn", "ddpg", "sac")
sys.path.append(str(Path(__file__).resolve().parents[2]))  # finds the scripts in an uninstalled clone


def import_run_script(run_dir: str | Path) -> ModuleType:
    """Import the script that saved a run. It must be one of SCRIPTS, whatever config.json says."""
    try:
        config_path = Path(run_dir, "config.json").expanduser()
        name = json.loads(config_path.read_bytes())["script"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{run_dir} is not a run directory: {error}") from None
    if name not in SCRIPTS:
        raise ValueError(f"{run_dir} was saved by {name}, which is none of {', '.join(SCRIPTS)}: pass --script")
    return importlib.import_module(name)


def import_file(file_name: str) -> ModuleType:
    path = Path(file_name).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"opened_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"{file_name} is missing, or is not a Python file")
    sys.path.insert(0, str(path.parent))
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def import_actor_class(reference: str) -> type:
    """Import the class that FILE.py:NAME names."""
    file_name, _, class_name = reference.rpartition(":")
    if not file_name:
        raise ValueError(f"--actor must be FILE.py:NAME, got {reference}")
    module = import_file(file_name)
    if not hasattr(module, class_name):
        raise ValueError(f"--actor must be FILE.py:NAME, and {file_name} does not define {class_name}")
    return getattr(module, class_name)


def add_run_arguments(parser: argparse.ArgumentParser, env_help: str) -> None:
    parser.add_argument("run_dir", help="a run directory")
    parser.add_argument("--env", help=env_help)
    parser.add_argument("--script", metavar="FILE.py", help="the edited copy or the variant that trained the run")
    parser.add_argument("--actor", metavar="FILE.py:NAME", help="the class of the run's actor")
    parser.add_argument("--no-check-actor", action="store_true", help="load even if the actor's code has changed")


class PolicyLoader:
    """Imports the code that the arguments of add_run_arguments() name, and loads the run with it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.run_dir = Path(args.run_dir).expanduser().absolute()  # an env may call os.chdir
        self.env_reference: str | None = args.env
        self.check_actor = not args.no_check_actor
        self.actor_class = import_actor_class(args.actor) if args.actor else None

        user_module = import_file(args.script) if args.script else None
        # An edited copy defines load_config. A variant has only a Config, and uses its base script.
        if user_module is not None and hasattr(user_module, "load_config"):
            self.script = user_module
        else:
            self.script = import_run_script(args.run_dir)
        self.config_class = getattr(user_module, "Config", self.script.Config)

    def make_env(self, render_mode: str) -> gym.Env:
        """Build the run's evaluation env."""
        config = self.script.load_config(self.run_dir, self.config_class, resume=False, env=self.env_reference)
        if self.script.is_batched_simulator(config.env):
            hint = "Pass an ordinary env with the same spaces as --env"
            raise ValueError(f"{config.env} is a batched simulator, which cannot be rendered. {hint}")
        config.env_kwargs |= config.eval_env_kwargs
        if config.env != self.script.load_checkpoint(self.run_dir / "policy.pt", "meta")["config"]["env"]:
            config.env_kwargs = self.select_env_kwargs(config.env, config.env_kwargs)
        env = self.script.make_env(config, render_mode=render_mode)
        env.reset(seed=0)  # some envs define their spaces only in reset()
        return env

    def select_env_kwargs(self, env: str, env_kwargs: dict[str, Any]) -> dict[str, Any]:
        """The run's arguments that another env accepts. A batched simulator has its own, such as `device`."""
        try:
            parameters = self.script.get_parameter_defaults(self.script.resolve_env_fn(env))
        except ImportError:  # make_env() reports it
            return env_kwargs
        accepted_names = {*parameters, *inspect.signature(gym.make).parameters}
        unknown_names = set() if "**" in parameters else env_kwargs.keys() - accepted_names
        if unknown_names:
            self.script.warn(f"{env} does not take the run's env_kwargs {sorted(unknown_names)}, so they are omitted")
        return {name: value for name, value in env_kwargs.items() if name not in unknown_names}

    def load_policy(self, env: gym.Env | None = None) -> "Policy":
        policy = self.script.load(
            self.run_dir,
            env or self.env_reference,
            actor=self.actor_class,
            kind=self.config_class,
            check_actor=self.check_actor,
        )
        if env and policy.spaces.actor_features is not None:  # load() has then used the run's own spaces
            self.check_actor_spaces(policy, env)
        return policy

    def check_actor_spaces(self, policy: "Policy", env: gym.Env) -> None:
        """With --actor-keys, the env needs the run's action space and the actor's keys, but no privileged key."""
        subspaces = dict(policy.spaces.observation_space.spaces)
        for key in [key for key in subspaces if key not in policy.spaces.privileged_defaults]:
            if not isinstance(env.observation_space, gym.spaces.Dict) or key not in env.observation_space.spaces:
                raise ValueError(f"the actor reads the Dict key {key!r}, but the env observes {env.observation_space}")
            subspaces[key] = env.observation_space[key]
        space_pair = self.script.SpacePair(gym.spaces.Dict([*subspaces.items()]), self.script.Spaces(env).action_space)
        self.script.Spaces(space_pair).check_signature(policy.spaces.get_signature())
