"""Every script on an accelerator: always the simulated one, and CUDA and MPS where they are available."""

import itertools
import re
import sys
import traceback
from collections import Counter

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from support import (
    ROOT,
    build_env,
    has_continuous_actions,
    read_checkpoint,
    read_metrics,
    resume_run,
    run_python,
    select_env,
    train_short,
    wait_for_exit,
)
from sync_scripts import SCRIPTS
from user_envs import Timestamp

import ddpg
import ppo
import sac

simulated_only = pytest.mark.parametrize("device", ["sim"], indirect=True)
ENV_CASES = [(script, env, {}) for script in SCRIPTS for env in ("Probe", "Pixels")]
ENV_CASES += [(script, "UnevenBounds", {}) for script in SCRIPTS if script != "dqn"]
ENV_CASES += [
    (script, "SeveralChoices", {"binary": binary}) for script in ("ppo", "a2c_multiprocess") for binary in (False, True)
]


def test_device_tests_pass_on_the_simulated_gpu(simulated_gpu_tests):
    assert " passed" in wait_for_exit(simulated_gpu_tests)


@simulated_only
def test_gpu_benchmark_prints_its_table(device):
    arguments = ["dqn", "--device", device, "--parts", "speed", "--arms", "eager", "--turns", 1]
    output = run_python(ROOT / "tests/benchmarks/gpu.py", *arguments)
    assert re.search(r"\| DQN, 128x128 \| [\d,]+ \|", output), output


@pytest.mark.parametrize("script, env_name, env_kwargs", ENV_CASES, indirect=["script"])
def test_train_evaluate_load_and_resume_across_devices(script, env_name, env_kwargs, device):
    env_fields = select_env(script, env_name, **env_kwargs)
    extra_fields = {"td3": env_name == "Probe"} if script is ddpg else {}
    policy = train_short(script, device=device, total_timesteps=32, **env_fields, **extra_fields)
    assert {parameter.device.type for parameter in policy.actor.parameters()} == {device}
    assert {tensor.device.type for tensor in read_checkpoint()["agent"].values()} == {"cpu"}
    env = build_env(**env_fields)
    on_device, on_cpu = (script.evaluate(script.load("run", env, name), env, episodes=3) for name in (device, "cpu"))
    assert on_device == pytest.approx(on_cpu, abs=1e-2)
    for total_timesteps, name in (48, "cpu"), (64, device):
        policy = resume_run(script, env=env_fields["env"], device=name, total_timesteps=total_timesteps)
        assert policy.device.type == name
        assert read_checkpoint()["step"] == total_timesteps


@pytest.mark.parametrize("num_critics", [1, 3])
def test_every_critic_is_moved_optimized_and_saved(num_critics, device, monkeypatch):
    initial_weights = {}
    start = sac.Run.start

    def record_initial_weights(run, agent, **components):
        initial_weights.update({name: value.cpu().clone() for name, value in agent.critics.state_dict().items()})
        assert {parameter.device.type for parameter in agent.parameters()} == {device}
        return start(run, agent, **components)

    monkeypatch.setattr(sac.Run, "start", record_initial_weights)
    train_short(sac, num_critics=num_critics, device=device)
    assert len(initial_weights) == 4  # the weights and biases of two layers
    for name, before in initial_weights.items():
        after = read_checkpoint()["agent"][f"critics.{name}"]
        assert len(after) == num_critics
        assert (after != before).flatten(1).any(1).all()


def test_discrete_observations_reach_the_device(device):
    policy = train_short(ppo, device=device, **select_env(ppo, "OffsetDiscrete"))
    assert type(policy(7)) is np.int64
    assert policy.observe(np.zeros((1, 2))).device.type == device


@pytest.mark.parametrize("script", ["ppo", "sac"], indirect=True)
def test_float64_spaces_need_no_float64_on_the_device(script, device):
    policy = train_short(script, device=device, **select_env(script, "UnevenBounds"))
    action = policy(np.ones(1, np.float64))
    assert (action.dtype, action.shape) == (np.float64, (3,))
    assert isinstance(read_metrics()[-1]["entropy"], float)


class ContinuousTimestamp(Timestamp):
    action_space = Box(0, 1, (1,))

    def compute_reward(self, action):
        return super().compute_reward(round(action.item()))


def test_large_offset_keeps_its_precision_without_float64_on_the_device(script, device, monkeypatch):
    """The two observations, 1,700,000,000 and the next integer, are equal in float32."""
    update_inputs = []
    call_update = script.GraphedUpdate.__call__

    def record_update_inputs(update, agent, optimizer, batch, *arguments):
        batch = batch() if callable(batch) else batch
        update_inputs.append(batch["observation"])
        return call_update(update, agent, optimizer, batch, *arguments)

    monkeypatch.setattr(script.GraphedUpdate, "__call__", record_update_inputs)
    env = ContinuousTimestamp if has_continuous_actions(script) else Timestamp
    trained_policy = train_short(script, env=env, device=device)

    assert (update_inputs[-1].device.type, update_inputs[-1].dtype) == (device, torch.float32)
    assert max(np.ptp(inputs.cpu().numpy()) for inputs in update_inputs[-3:]) > 1
    observations = np.array([[1_700_000_000.0], [1_700_000_001.0]])
    expected = script.load("run", device="cpu").observe(observations)
    assert expected[1] - expected[0] > 1
    for policy in trained_policy, script.load("run", device=device):
        torch.testing.assert_close(policy.observe(observations).cpu(), expected)


def count_transfers_per_iteration(script, monkeypatch, directions, **overrides):
    """Train on the simulated GPU. Return the transfer count between consecutive calls of Run.advance."""
    crossings = sys.modules["simulated_gpu"].crossings
    totals = []
    advance = script.Run.advance

    def count_and_advance(*arguments):
        totals.append(sum(crossings[direction] for direction in directions))
        advance(*arguments)

    monkeypatch.setattr(script.Run, "advance", count_and_advance)
    train_short(script, device="sim", log_interval=1000, **overrides)
    return [after - before for before, after in itertools.pairwise(totals)]


@simulated_only
def test_only_action_selection_reads_from_the_device(script, device, monkeypatch):
    read_counts = count_transfers_per_iteration(script, monkeypatch, ["device to host"])
    steps_per_iteration = 32 // (len(read_counts) + 1)
    assert max(read_counts) == steps_per_iteration


@simulated_only
@pytest.mark.parametrize("env_name, update_factor", [("Probe", 1), ("Probe", 8), ("Pixels", 1)])
def test_env_step_makes_at_most_two_transfers_for_any_update_count(
    script, update_factor, env_name, device, monkeypatch
):
    """Episodes end, n-step returns complete, and the replay buffer wraps around within the run."""
    steps_per_iteration = 1
    overrides = dict(updates_per_step=0.5 * update_factor, buffer_size=21, n_step=3)
    if script.SCRIPT == "ppo":
        steps_per_iteration = 8
        overrides = dict(num_steps=steps_per_iteration, update_epochs=update_factor)
    elif script.SCRIPT == "a2c_multiprocess":  # one update per rollout
        steps_per_iteration = 8 // update_factor
        overrides = dict(num_steps=steps_per_iteration)
    overrides |= dict(total_timesteps=48, eval_episodes=0, **select_env(script, env_name))
    counts = count_transfers_per_iteration(script, monkeypatch, ["device to host", "host to device"], **overrides)
    assert max(counts) == 2 * steps_per_iteration
    assert "episode_return" in read_checkpoint()["rows"][-1]


@simulated_only
def test_training_transfers_data_only_in_to_device_packed_and_to_host(script, device, monkeypatch):
    callers = set()
    start = script.Run.start

    class CallerRecorder(Counter):
        def __setitem__(self, direction, count):
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
            if direction != "operators":
                caller = next(frame for frame in frames if frame.f_globals is vars(script))
                callers.add((direction, caller.f_code.co_name))

    def start_and_record(*arguments, **components):
        policy = start(*arguments, **components)
        monkeypatch.setattr(sys.modules["simulated_gpu"], "crossings", CallerRecorder())
        return policy

    monkeypatch.setattr(script.Run, "start", start_and_record)
    monkeypatch.setattr(script.Run, "save", lambda run: None)
    train_short(script, device=device)
    callers.discard(("host to device", "set_descriptions"))  # the first observation of the evaluation env
    assert callers == {("host to device", "to_device_packed"), ("device to host", "to_host")}
