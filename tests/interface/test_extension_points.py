"""The class attributes with which a Config subclass replaces a part of a script."""

from pathlib import Path

import gymnasium as gym
import pytest
from support import make_short_config, read_metrics

DEFAULT_CLASS_NAMES = {
    "actor_class": "Actor",
    "agent_class": "Agent",
    "pool_class": "SubprocVecEnv",
    "run_class": "Run",
}


def train_variant(script, on_report=None, **class_attributes):
    config_class = type("VariantConfig", (script.Config,), class_attributes)
    config = config_class(**make_short_config(script, eval_episodes=0))
    return script.train(config, on_report)


def make_counting_subclass(base_class):
    class CountingSubclass(base_class):
        instance_count = 0

        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            CountingSubclass.instance_count += 1

    return CountingSubclass


def test_class_extension_points_replace_the_default_classes(script):
    subclasses = {
        name: make_counting_subclass(getattr(script, class_name)) for name, class_name in DEFAULT_CLASS_NAMES.items()
    }
    train_variant(script, **subclasses)

    instance_counts = {name: subclass.instance_count for name, subclass in subclasses.items()}
    assert instance_counts == dict.fromkeys(DEFAULT_CLASS_NAMES, 1)


@pytest.mark.parametrize(
    "script, name, class_name",
    [
        ("dqn", "replay_class", "ReplayBuffer"),
        ("ddpg", "replay_class", "ReplayBuffer"),
        ("sac", "replay_class", "ReplayBuffer"),
        ("ddpg", "noise_class", "ActionNoise"),
    ],
    indirect=["script"],
)
def test_off_policy_extension_point_replaces_the_default_class(script, name, class_name):
    subclass = make_counting_subclass(getattr(script, class_name))
    train_variant(script, **{name: subclass})
    assert subclass.instance_count == 1


def test_update_fn_replaces_the_update(script):
    default_update = script.update_q_network if script.SCRIPT == "dqn" else script.update

    def update(*args):
        return default_update(*args) | {"variant_metric": 7}

    train_variant(script, update_fn=staticmethod(update))
    assert read_metrics()[-1]["variant_metric"] == 7


@pytest.mark.parametrize("script", ["ppo", "a2c_multiprocess"], indirect=True)
def test_batch_fn_receives_each_rollout_and_can_record_a_metric(script):
    def build_batch(run, rollout):
        run.logger.record("rollout_size", rollout["reward"].numel())
        return script.judge_rollout(rollout, run.agent, run.policy, run.config)

    train_variant(script, batch_fn=staticmethod(build_batch))
    assert [row["rollout_size"] for row in read_metrics()] == [16] * 4


class ConstantCost(gym.Wrapper):
    def step(self, action):
        *transition, _ = super().step(action)
        return *transition, {"cost": 7}


def test_wrapper_class_and_info_keys_apply_to_every_env(any_script):
    costs = []

    def record_costs(row, policy, envs):
        costs.extend(envs.step(policy.act(envs.observation)).info["cost"])
        return True

    train_variant(any_script, record_costs, wrapper_class=ConstantCost, info_keys=("cost",))
    assert costs == [7, 7]


@pytest.mark.parametrize(
    "misspelled_name, expected_name",
    [("actor_cls", "actor_class"), ("wraper_class", "wrapper_class"), ("info_key", "info_keys")],
)
def test_misspelled_extension_point_is_rejected(any_script, misspelled_name, expected_name):
    with pytest.raises(any_script.UsageError, match=f"{misspelled_name}.*{expected_name}"):
        train_variant(any_script, **{misspelled_name: None})
    assert list(Path().iterdir()) == []


def test_misspelled_actor_method_warns(any_script, capsys):
    class MisspelledActor(any_script.Actor):
        def reset_states(self, done):
            raise AssertionError("only reset_state is called")

    train_variant(any_script, actor_class=MisspelledActor)
    assert "Did you mean reset_state?" in capsys.readouterr().err
