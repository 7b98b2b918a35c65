"""The checker: `python -m pytest docs/lessons -k NAME` tests exercises/NAME.py.

Each check is a small case that can be computed by hand. It lists the results of common mistakes,
each with a hint.
"""

import importlib.util
import math
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from numpy.typing import ArrayLike
from torch import Tensor, tensor

EXERCISE_DIRECTORY = Path(__file__).resolve().with_name("exercises")
SIGN_HINT = "An optimizer minimizes, so the loss is the negative of the objective."


def check_condition(condition: object, hint: str) -> None:
    if not condition:
        pytest.fail(hint, pytrace=False)


def load_exercise(name: str) -> ModuleType:
    path = EXERCISE_DIRECTORY / f"{name}.py"
    source = path.read_text("utf-8-sig")
    check_condition(
        not source.rstrip().endswith("raise NotImplementedError"),
        f"Replace the `raise` statement in {path} with your implementation.",
    )
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    # Compile the source: after two edits within one second, import could use a stale .pyc file.
    exec(compile(source, path, "exec"), vars(module))
    return module


def check_close(
    description: str,
    actual: Tensor | ArrayLike,
    expected: ArrayLike,
    *mistakes: tuple[ArrayLike, str],
) -> None:
    """Fail unless `actual` is close to `expected`. Each mistake is an incorrect result and a hint."""
    values = np.array(actual.tolist() if isinstance(actual, Tensor) else actual, float)
    check_condition(
        values.shape == np.shape(expected),
        f"{description}: expected shape {np.shape(expected)}, got {values.shape}.",
    )
    hints = [hint for incorrect, hint in mistakes if np.allclose(values, incorrect, atol=1e-3)]
    hint = hints[0] if hints else "Compute this case by hand."
    check_condition(
        np.allclose(values, expected, atol=1e-3),
        f"{description}: expected {expected!r}, got {values.round(3).tolist()}. {hint}",
    )


def test_returns() -> None:
    compute_returns = load_exercise("returns").compute_discounted_returns
    check_close(
        "rewards=[1, 2, 4], gamma=0.5",
        compute_returns([1.0, 2.0, 4.0], 0.5),
        [3, 4, 4],
        ([7, 6, 4], "Later rewards must be discounted."),
        ([4, 4, 3], "Iterating backwards is correct. Now reverse the list."),
        ([3, 3, 3], "That is the whole episode's return. G[t] excludes the rewards before step t."),
        ([1, 2.5, 5.25], "That sums past rewards. Iterate backwards from the last step."),
        ([3, 2, 1], "The exponent of gamma counts from step t, not from the episode's start."),
    )
    check_close("rewards=[-1, 10], gamma=0.9", compute_returns([-1.0, 10.0], 0.9), [8, 10])


def test_policy_gradient() -> None:
    compute_actor_loss = load_exercise("policy_gradient").compute_actor_loss
    # The action probabilities of the two states are (1/4, 3/4) and (1/2, 1/2).
    logits = tensor([[0.0, math.log(3)], [0.0, 0.0]], requires_grad=True)
    value = tensor([1.0, 1.0], requires_grad=True)
    loss = compute_actor_loss(logits, tensor([0, 1]), tensor([5.0, -1.0]), value)
    check_condition(loss.shape == (), f"The loss must be a scalar, got shape {list(loss.shape)}.")
    loss.backward()
    check_close(
        "gradient of logits[:, 0] with advantages [4, -2]",
        torch.as_tensor(logits.grad)[:, 0],
        [-1.5, -0.5],
        ([1.5, 0.5], SIGN_HINT),
        ([-3, -1], "Average over the batch, so that the batch size does not scale the gradient."),
        ([-1.875, -0.25], "Subtract the baseline from the return."),
        ([-0.375, -0.25], "Use the logarithm of the probability."),
        ([-2, 0], "Logits are not log probabilities: normalize them with log_softmax."),
        (
            [-0.375, 0.25],
            "[batch, 1] was broadcast against [batch], so each action got every advantage.",
        ),
    )
    check_condition(
        value.grad is None or not value.grad.any(),
        "The actor's loss must not train the critic: detach `value`.",
    )


def test_advantages() -> None:
    compute_advantages = load_exercise("advantages").compute_advantages

    def compute_first_env_advantages(terminated: list[int], truncated: list[int]) -> Tensor:
        """Compute three steps of one env, in a batch with a second env that has only zeros."""
        reward = [1, 3, 7]
        value = [2, 6, 4]
        next_value = [6, 4, 2]
        inputs = [
            torch.stack([tensor(column).float(), torch.zeros(3)], 1)
            for column in (reward, value, next_value, terminated, truncated)
        ]
        advantage = compute_advantages(*inputs, 0.5, 0.25)
        check_close("an env whose rewards and values are 0", advantage[:, 1], [0, 0, 0])
        return advantage[:, 0]

    check_close(
        "TD errors [2, -1, 4], gamma=0.5, gae_lambda=0.25",
        compute_first_env_advantages(terminated=[0, 0, 0], truncated=[0, 0, 0]),
        [1.9375, -0.5, 4],
        ([2, -1, 4], "Those are the one-step TD errors. Add the later ones, discounted."),
        ([1.875, -0.5, 4], "Add the next step's advantage, not only its TD error."),
        ([2.5, 1, 4], "The weight decays by gae_lambda as well as gamma."),
        ([2, 0, 4], "The weight decays by gamma as well as gae_lambda."),
        ([2, -0.75, 3.906], "An advantage depends on later TD errors, so iterate backwards."),
        ([3.9375, 5.5, 8], "That is the critic's target. The advantage is that minus V(s)."),
    )
    boundary_hint = "The next step belongs to another episode, so do not add its advantage."
    terminal_hint = "A terminal state has no future reward, so do not bootstrap from V(s')."
    check_close(
        "terminated at the first step",
        compute_first_env_advantages(terminated=[1, 0, 0], truncated=[0, 0, 0]),
        [-1, -0.5, 4],
        ([-1.0625, -0.5, 4], boundary_hint),
        ([2, -0.5, 4], terminal_hint),
        ([1.9375, -0.5, 4], terminal_hint),
    )
    check_close(
        "truncated at the first step",
        compute_first_env_advantages(terminated=[0, 0, 0], truncated=[1, 0, 0]),
        [2, -0.5, 4],
        ([1.9375, -0.5, 4], boundary_hint),
        ([-1, -0.5, 4], "Truncation is not termination: bootstrap from V(s')."),
    )
    check_close(
        "terminated at the last step",
        compute_first_env_advantages(terminated=[0, 0, 1], truncated=[0, 0, 0]),
        [1.922, -0.625, 3],
        ([1.9375, -0.5, 4], terminal_hint),
    )


def test_clipped_loss() -> None:
    compute_clipped_loss = load_exercise("clipped_loss").compute_clipped_loss

    def check_loss(
        ratios: list[float],
        advantage: float,
        expected: float,
        *mistakes: tuple[float, str],
    ) -> None:
        old_log_prob = torch.full((len(ratios),), -2.0)
        log_prob = old_log_prob + tensor(ratios).log()
        advantages = torch.full_like(old_log_prob, advantage)
        loss = compute_clipped_loss(log_prob, old_log_prob, advantages, 0.2)
        check_close(f"{ratios=}, {advantage=}, clip_coef=0.2", loss, expected, *mistakes)

    check_loss(
        [1.1, 1.1],
        2,
        -2.2,
        (2.2, SIGN_HINT),
        (-4.4, "Average over the batch."),
        (-2 / 1.1, "The ratio is the new probability divided by the old."),
        (-2 * math.log(1.1), "log_prob - old_log_prob is the log of the ratio. Take its exp."),
    )
    check_loss([2.0], 1, -1.2, (-2, "The objective must not rise beyond the clip range."))
    minimum_hint = "A change against the advantage is not clipped: take the minimum of both products."
    check_loss([2.0], -1, 2, (1.2, minimum_hint))
    check_loss([0.5], 1, -0.5, (-0.8, minimum_hint))
    check_loss([0.5], -1, 0.8, (0.5, "Clip the ratio from below too."))
    check_loss([2.0, 0.5], 1, -0.85, (-1, "Take the minimum for each sample, and then the mean."))


def test_double_q() -> None:
    compute_td_target = load_exercise("double_q").compute_td_target
    online_q = tensor([[1.0, 6.0, 2.0], [1.0, 0.0, 0.0]])
    target_q = tensor([[10.0, 4.0, 0.0], [2.0, 0.0, 12.0]])
    check_close(
        "reward=[1, 1], terminated=[0, 0], gamma=0.5",
        compute_td_target(torch.ones(2), torch.zeros(2), online_q, target_q, 0.5),
        [3, 2],
        ([6, 7], "That is plain DQN. Select the action with online_q, and evaluate with target_q."),
        ([4, 1.5], "online_q selects the action, but target_q must evaluate it."),
        ([1.5, 1], "The networks are swapped: online_q selects, and target_q evaluates."),
        ([5, 3], "Discount the next value."),
    )
    check_close(
        "reward=[1, 1], terminated=[1, 0], gamma=0.5",
        compute_td_target(torch.ones(2), tensor([1.0, 0.0]), online_q, target_q, 0.5),
        [1, 2],
        ([3, 2], "A terminal state has no future reward, so do not bootstrap from it."),
        ([0, 2], "The target still includes the reward of the terminating step."),
    )


def test_squashed_gaussian() -> None:
    sample_action = load_exercise("squashed_gaussian").sample_squashed_gaussian
    mean = tensor([[0.0, 1.0]], requires_grad=True)
    log_std = torch.full((1, 2), math.log(0.5))
    action, log_prob = sample_action(mean, log_std, tensor([[1.0, 0.0]]))
    check_close(
        "action for mean=[0, 1], std=0.5, noise=[1, 0]",
        action,
        [[0.462, 0.762]],
        ([[0.5, 1]], "Apply tanh to the Gaussian sample."),
        ([[-0.6, 0.762]], "The standard deviation is exp(log_std)."),
    )
    check_condition(
        action.requires_grad,
        "The Q-value's gradient reaches the actor through the action, so do not detach it.",
    )
    check_close(
        "log_prob for mean=[0, 1], std=0.5, noise=[1, 0]",
        log_prob,
        [0.156],
        ([-0.952], "That is the density before tanh. Divide it by the derivative of tanh."),
        ([-2.059], "The Jacobian correction has the wrong sign: saturation raises the density."),
        ([0.078], "The dimensions are independent, so sum their log probabilities."),
        ([-1.23], "A Gaussian's density is inversely proportional to its std: subtract log_std."),
    )
    detach_hint = "The entropy's gradient reaches the actor through log_prob: detach no part of it."
    check_condition(log_prob.requires_grad, detach_hint)
    (gradient,) = torch.autograd.grad(log_prob.sum(), mean)
    check_condition(gradient.allclose(2 * action, atol=1e-3), detach_hint)
    _, saturated_log_prob = sample_action(tensor([[30.0]]), torch.zeros(1, 1), torch.zeros(1, 1))
    check_condition(
        saturated_log_prob.isfinite().all(),
        "At mean=30, tanh rounds to 1 and the Jacobian correction is infinite. Keep it finite.",
    )


class TerminatingEnv(gym.Env):
    """Every episode is one step with a reward of 1."""

    observation_space = gym.spaces.Discrete(1)
    action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, 1.0, True, False, {}


def test_value_underestimation() -> None:
    exercise = load_exercise("value_underestimation")
    env = mock.Mock(wraps=gym.wrappers.TimeLimit(exercise.ConstantRewardEnv(), 5))
    value = exercise.estimate_value(env)
    check_condition(env.reset.call_count > 1, "Truncation ends the episode too, so reset the env.")
    check_condition(
        abs(value - 10) < 0.1,
        f"Expected a value of 10, got {value:.1f}. Would the rewards stop without the time limit?",
    )
    value = exercise.estimate_value(TerminatingEnv())
    check_condition(
        abs(value - 1) < 0.1,
        f"An env that terminates after one reward of 1 has a value of 1, got {value:.1f}. "
        "Do not bootstrap on termination.",
    )


def test_constant_value() -> None:
    check_close(
        "returns=[1, 2, 6]",
        load_exercise("constant_value").fit_critic(torch.eye(3), tensor([1.0, 2.0, 6.0])),
        [1, 2, 6],
        ([3, 3, 3], "Print the shape of `returns - value`."),
    )


def test_worker_eof_error() -> None:
    path = EXERCISE_DIRECTORY / "worker_eof_error.py"
    check_condition(
        re.search(r"""\(["']spawn["']\)""", path.read_text("utf-8")),
        "Keep the spawn start method: Windows has no fork, and CUDA fails in a forked process.",
    )
    process = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=120)
    check_condition(
        process.returncode == 0 and process.stdout.count("first observation:") == 1,
        "Read the first traceback, not the last. What runs when the worker imports this file?",
    )


def test_unclipped_ratio() -> None:
    # Run enough epochs that a lower learning rate, which only delays the symptom, fails.
    probability = load_exercise("unclipped_ratio").update_policy(3000)
    message = f"Expected a probability near 0.6, got {probability:.2f}."
    check_condition(probability < 0.65, f"{message} Print `ratio`. Which policy is the old one?")
    check_condition(probability > 0.55, f"{message} The policy no longer learns.")


def test_wrong_final_observation() -> None:
    check_close(
        "num_steps=4",
        load_exercise("wrong_final_observation").collect_transitions(4),
        [(0, 1), (1, 2), (2, 3), (0, 1)],
        (
            [(0, 1), (1, 2), (2, 0), (0, 1)],
            "An episode's final observation differs from the observation that reset() returns.",
        ),
        (
            [(0, 1), (1, 2), (2, 3), (3, 1)],
            "The final observation is correct, but the next step must start from reset()'s.",
        ),
    )


def test_missing_parameters() -> None:
    critic = load_exercise("missing_parameters").TwinCritic()
    q_values = critic(torch.ones(3, 4))
    check_condition(q_values.shape == (3, 2), "Keep both heads.")
    check_condition(
        len(list(critic.parameters())) > 2,
        "Print named_parameters(). Which layers has the module registered?",
    )
    check_condition(not torch.equal(*q_values.T), "The two heads must not share parameters.")


class EntropyBonusEnv(gym.Env):
    """In state 0, action 0 terminates with a reward of 1, and action 1 leads to state 1.

    In state 1, both actions terminate with a reward of 1. So only the entropy that is available in
    state 1 makes action 1 better.
    """

    observation_space = gym.spaces.Discrete(2)
    action_space = gym.spaces.Discrete(2)

    def __init__(self) -> None:
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[int, dict]:
        self.state = 0
        return self.state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        terminated = bool(self.state == 1 or action == 0)
        self.state = 1
        return self.state, float(terminated), terminated, False, {}


class TwoArmedBanditEnv(EntropyBonusEnv):
    """Every episode is one step, whose reward is the action's index."""

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        return 0, float(action), True, False, {}


def test_discrete_sac(tmp_path: Path) -> None:
    path = EXERCISE_DIRECTORY / "discrete_sac.py"
    check_condition(path.exists(), f"Copy sac.py to {path}, and edit the copy.")
    script = load_exercise("discrete_sac")
    check_condition(
        script.takes(EntropyBonusEnv.action_space),
        "Start with takes(), which still rejects a Discrete space.",
    )
    shared_config = {
        "hidden": (32,),
        "num_workers": 0,
        "eval_episodes": 0,
        "gamma": 1.0,
        "tau": 0.05,
        "updates_per_step": 0.25,
        "n_step": 1,
        "norm_reward": False,
        "alpha": 0.5,
    }

    config = script.Config(
        **shared_config,
        env=EntropyBonusEnv,
        total_timesteps=2000,
        learning_rate=0.01,
        autotune=False,
        run_dir=tmp_path / "fixed_alpha",
    )
    policy = script.train(config)
    # V(state 1) = 1 + alpha log 2. The optimal policy is softmax(Q / alpha), so pi(1|state 0) = 2/3.
    observations = np.tile(policy.spaces.encode(0), (4000, 1))
    probability = policy.act(observations).float().mean().item()
    if abs(probability - 0.5) < 0.06:
        hint = "The next state's value must include its entropy."
    else:
        hint = "It should be softmax(Q / alpha). Check the actor's loss, and that act() samples."
    check_condition(
        abs(probability - 2 / 3) < 0.06,
        f"EntropyBonusEnv: expected pi(action 1|state 0) = 0.67, got {probability:.2f}. {hint}",
    )
    check_condition(policy(0) == 1, "The deterministic policy must take the most probable action.")

    config = script.Config(
        **shared_config,
        env=TwoArmedBanditEnv,
        total_timesteps=3000,
        learning_rate=0.03,
        run_dir=tmp_path / "tuned_alpha",
    )
    metrics_history: list[dict[str, float]] = []
    script.train(config, lambda metrics, _: metrics_history.append(metrics))
    entropy = metrics_history[-1]["entropy"]
    check_condition(
        abs(entropy - 0.35) < 0.1,
        f"TwoArmedBanditEnv: with autotune, expected an entropy of log(2) / 2, got {entropy:.2f}.",
    )
