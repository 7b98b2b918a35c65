"""train(), Policy and evaluate(), called from Python."""

import copy
import functools
import signal

import gymnasium as gym
import matplotlib
import pytest
import torch
from support import are_tensors_equal, read_checkpoint, train_short

import ppo


def test_policy_returns_valid_deterministic_or_sampled_actions(script):
    train_short(script)
    policy = script.load("run")
    env = gym.make(script.Config.env)
    observation, _ = env.reset(seed=0)

    assert env.action_space.contains(policy(observation))
    assert len({str(policy(observation)) for _ in range(20)}) == 1
    assert len({str(policy(observation, deterministic=False)) for _ in range(2000)}) > 1


def test_acting_does_not_update_the_observation_statistics(script):
    policy = train_short(script)
    statistics = copy.deepcopy(policy.normalizer.state_dict())

    script.evaluate(policy, gym.make(script.Config.env), episodes=2)

    assert statistics["count"] == 64
    actual = policy.normalizer.state_dict()
    assert torch.equal(actual.pop("reservoir"), statistics.pop("reservoir"))
    assert actual == statistics


def test_evaluate_truncates_at_max_steps():
    policy = train_short(ppo)
    assert ppo.evaluate(policy, gym.make("CartPole-v1"), 1, max_steps=5) == [5]


def test_same_seed_gives_the_same_weights(script):
    for run_dir, seed in ("first", 1), ("repeated", 1), ("other", 2):
        train_short(script, run_dir=run_dir, seed=seed)

    weights = read_checkpoint("first")["agent"]
    assert are_tensors_equal(weights, read_checkpoint("repeated")["agent"])
    assert not are_tensors_equal(weights, read_checkpoint("other")["agent"])


def test_consecutive_seeds_share_no_env_seed(script):
    env_seeds = []

    def record_env_seeds(row, policy, envs):
        env_seeds.extend(envs.call(lambda env: env.np_random_seed))
        return True

    for seed in 1, 2:
        train_short(script, record_env_seeds, seed=seed, run_dir=f"seed-{seed}")

    assert len(env_seeds) == len(set(env_seeds)) == 4


def get_process_state():
    return {
        "signal_handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "thread_count": torch.get_num_threads(),
        "matplotlib_backend": matplotlib.get_backend(),
        "denormal": torch.tensor(1e-40).item(),
        "matmul_precision": torch.backends.mkldnn.matmul.fp32_precision,
    }


@pytest.mark.curve
def test_train_restores_global_process_state(any_script, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    state_before = get_process_state()
    train_short(any_script, threads=3, hidden=(256,))
    assert get_process_state() == state_before


def test_wide_network_trains_with_full_float32_matmul(any_script):
    matrix = torch.randn(256, 256)
    exact_product = matrix.double() @ matrix.double()
    errors = []

    def measure_matmul_error(row, policy):
        errors.append((matrix @ matrix - exact_product).abs().max())

    train_short(any_script, measure_matmul_error, hidden=(256,))
    assert max(errors) < 1e-3  # the error is 0.1 in bfloat16, and 0.02 in TensorFloat-32
