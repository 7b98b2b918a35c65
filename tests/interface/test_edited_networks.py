"""A copy of a script with changed networks or another optimizer setup: ordinary PyTorch works."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import watch
from script_edits import extend_actor_init, find_line, insert_actor_layer, transform_actor_features
from support import (
    capture_exit,
    has_continuous_actions,
    import_edited_copy,
    read_checkpoint,
    read_json,
    read_metrics,
    resume_run,
    select_env,
    train_short,
)


def train_and_get_weights(script):
    """Return the agent's weights before the first update and after the last."""
    checkpoints = []  # a run saves at step 0, and save_seconds has not passed at the first report
    train_short(script, lambda *_: checkpoints.append(read_checkpoint()), save_seconds=3600)
    assert checkpoints[0]["step"] == 0
    return checkpoints[0]["agent"], read_checkpoint()["agent"]


def test_dropout_is_active_only_in_gradient_steps(script):
    edited = import_edited_copy(script, *insert_actor_layer(script, "nn.Dropout(0.5)"))
    modes = set()

    def record_mode(layer, inputs):
        if isinstance(layer, torch.nn.Dropout):
            modes.add((layer.training, torch.is_grad_enabled()))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_mode):
        trained_policy = train_short(edited)
        loaded_policy = edited.load("run")
        observation, _ = gym.make(edited.Config.env).reset(seed=0)
        assert np.array_equal(trained_policy(observation), loaded_policy(observation))
    assert modes == {(True, True), (False, False)}


def test_batch_norm_statistics_are_learned_in_updates_and_frozen_when_acting(script):
    edited = import_edited_copy(script, *insert_actor_layer(script, "nn.BatchNorm1d(self.encoder.size)"))
    policy = train_short(edited)
    saved_mean = read_checkpoint()["agent"]["actor.extra.running_mean"]
    assert saved_mean.any()

    env = gym.make(edited.Config.env)
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(policy(observation))  # training mode rejects a batch of one
    assert torch.equal(policy.actor.extra.running_mean, saved_mean)


@pytest.mark.parametrize(
    "script, overrides", [("dqn", {"target_network_frequency": 1}), ("ddpg", {})], indirect=["script"]
)
def test_actor_batch_norm_statistics_reach_the_target_network(script, overrides):
    edited = import_edited_copy(script, *insert_actor_layer(script, "nn.BatchNorm1d(self.encoder.size)"))
    train_short(edited, **overrides)

    weights = read_checkpoint()["agent"]
    assert weights["actor.extra.running_mean"].any()
    assert torch.equal(weights["target_actor.extra.running_mean"], weights["actor.extra.running_mean"])


@pytest.mark.parametrize("script", ["ddpg", "sac"], indirect=True)
def test_critic_batch_norm_statistics_reach_the_target_network(script):
    add_layer = ("self.count = count\n", "self.count = count\n        self.norm = nn.BatchNorm1d(input_size)\n")
    apply_layer = ("torch.cat([features, action], -1)", "self.norm(torch.cat([features, action], -1))")
    train_short(import_edited_copy(script, add_layer, apply_layer))

    weights = read_checkpoint()["agent"]
    assert weights["critics.norm.running_mean"].any()
    assert torch.equal(weights["target_critics.norm.running_mean"], weights["critics.norm.running_mean"])


def test_frozen_layer_is_unchanged_while_the_others_train(script):
    edited = import_edited_copy(script, extend_actor_init(script, "self.body[0].requires_grad_(False)"))
    initial, final = train_and_get_weights(edited)
    assert torch.equal(initial["actor.body.0.weight"], final["actor.body.0.weight"])
    assert not torch.equal(initial["actor.body.2.weight"], final["actor.body.2.weight"])


def test_added_layer_is_trained(script):
    edits = insert_actor_layer(script, "nn.Linear(self.encoder.size, self.encoder.size)")
    initial, final = train_and_get_weights(import_edited_copy(script, *edits))
    assert not torch.equal(initial["actor.extra.weight"], final["actor.extra.weight"])


def test_each_parameter_group_anneals_from_its_own_learning_rate_across_a_resume(script):
    groups = "[dict(params=[*agent.parameters()][:1], lr=0.04), dict(params=[*agent.parameters()][1:])]"
    line = find_line(script, "), config.learning_rate, ")
    edited_line = re.sub(r"agent\.parameters\(\)|get_parameter_groups\(agent, config\)", groups, line)
    edited = import_edited_copy(script, (line, edited_line))

    train_short(edited, learning_rate=0.002)
    resume_run(edited, total_timesteps=128)

    checkpoint = read_checkpoint()
    progress_remaining = (2 if "replay" in checkpoint else 16) / 128
    learning_rates = [group["lr"] for group in checkpoint["optimizer"]["param_groups"]]
    assert learning_rates == pytest.approx([0.04 * progress_remaining, 0.002 * progress_remaining])


def test_actor_that_stores_its_activations_can_be_saved(script):
    store_activations = "(lambda x: setattr(self, 'activations', self.body(x)) or x)"
    edited = import_edited_copy(script, transform_actor_features(script, store_activations))
    train_short(edited, eval_interval=32)
    assert edited.load("run").normalizer.count == 64


def test_weights_are_rejected_by_an_actor_with_another_forward_pass(script, capsys):
    edited = import_edited_copy(script, transform_actor_features(script, "torch.neg"))
    train_short(edited, hidden=(32,), log_interval=4)

    for flag in "--eval", "--resume":
        code, stderr = capture_exit(script.main, [flag, "run"], capsys)
        assert code == 2
        assert "--no-check-actor" in stderr

    script.main(["--eval", "run", "--no-check-actor"])
    script.main(["--eval", "run"], actor=edited.Actor)
    assert capsys.readouterr().out.count("mean return") == 2
    env = gym.make(script.Config.env)
    expected_returns = edited.evaluate(edited.load("run"), env, 2)
    assert script.evaluate(script.load("run", actor=edited.Actor), env, 2) == expected_returns


class FirstStepTask(gym.Env):
    """Constant observation, 2 or 3 steps. Action 1 at the first step and 0 after it return 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    observation_space = gym.spaces.Box(0, 1, (1,))

    def __init__(self, continuous, render_mode=None):
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if continuous else gym.spaces.Discrete(2)
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        self.episode_length = self.np_random.integers(2, 4)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_correct = (np.ravel(action)[0] > 0.5) == (self.step_count == 1)
        terminated = self.step_count == self.episode_length
        return np.zeros(1, np.float32), is_correct / self.episode_length, terminated, False, {}

    def render(self):
        return np.zeros((4, 4, 3), np.uint8)


# Replaces Actor.act with the optimal policy for FirstStepTask.
STATEFUL_ACTOR_METHODS = """
    def reset_state(self, done):
        is_same_batch = len(done) == len(self.is_first_step)
        self.is_first_step = done | self.is_first_step if is_same_batch else done

    def act(self, observation, deterministic):
        action = self.is_first_step[:, None].to({dtype})
        self.is_first_step = torch.zeros_like(self.is_first_step)
        return action

    def original_act(self, observation"""
NO_EXPLORATION = {
    "ppo": {},
    "a2c_multiprocess": {},
    "dqn": {"learning_starts": 0, "start_e": 0, "end_e": 0},
    "ddpg": {"learning_starts": 0, "exploration_noise": 0},
    "sac": {"learning_starts": 0},
}


def test_stateful_actor_is_reset_at_every_episode_boundary(script, capsys):
    is_continuous = has_continuous_actions(script)
    methods = STATEFUL_ACTOR_METHODS.format(dtype=torch.float32 if is_continuous else torch.int64)
    edited = import_edited_copy(
        script,
        extend_actor_init(script, "self.is_first_step = torch.zeros(0, dtype=torch.bool)"),
        ("\n    def act(self, observation", methods),
    )
    env_overrides = select_env(script, "FirstStepTask", Path(__file__))

    policy = train_short(edited, eval_interval=16, **env_overrides, **NO_EXPLORATION[script.SCRIPT])

    for row in read_metrics():
        assert row["episode_return"] == pytest.approx(1)
        assert row["eval_return"] == pytest.approx(1)
    assert read_json("eval.json")["mean_return"] == pytest.approx(1)
    assert edited.evaluate(policy, FirstStepTask(is_continuous), 3) == pytest.approx([1, 1, 1])

    capsys.readouterr()
    edited.main(["--eval", "run", "--env", env_overrides["env"], "--eval-episodes", "7"])
    assert "mean return 1.00" in capsys.readouterr().out
    watch.main(["run", "--env", env_overrides["env"], "--script", "mine.py", "--gif", "episodes.gif"])
    assert capsys.readouterr().out.count("return 1.00") == 3
