"""With CUDA graphs, a run ends with the weights of the eager run, also in an edited copy of a script.

Each test runs on a simulation of capture and replay, and on CUDA where a GPU is available.
"""

import copy
import gc
import pickle
import weakref
from collections import Counter

import numpy as np
import pytest
import simulated_cuda_graph
import torch
from support import (
    import_edited_copy,
    off_policy_scripts,
    read_checkpoint,
    read_json,
    resume_run,
    select_env,
    train_short,
)

import a2c_multiprocess
import ddpg
import dqn
import ppo
import sac


class GraphTester:
    """Trains with and without graphs on one device, and counts the replays of each traced function."""

    def __init__(self, device, monkeypatch, capsys):
        self.device = device
        self.monkeypatch = monkeypatch
        self.capsys = capsys
        self.replay_counts = Counter()
        self.stderr = ""

    def instrument(self, script):
        if self.device == "cpu":
            self.monkeypatch.setattr(script, "uses_cuda_graphs", lambda config, _: config.cuda_graphs)
        call = script.CudaGraphFunction.__call__

        def count_replays(function, *inputs):
            outputs = call(function, *inputs)
            kind = "actor" if function.name == "Actor.act" else "update"
            self.replay_counts[kind] += function.graph is not None
            return outputs

        self.monkeypatch.setattr(script.CudaGraphFunction, "__call__", count_replays)

    def train_both(self, script, compile=False, **overrides):
        self.instrument(script)
        overrides = {"device": self.device, "total_timesteps": 192} | overrides
        train_short(script, run_dir="eager", cuda_graphs=False, **overrides)
        assert not self.replay_counts
        self.capsys.readouterr()
        train_short(script, cuda_graphs=True, compile=compile, **overrides)
        self.stderr = self.capsys.readouterr().err


@pytest.fixture(params=["simulated", "cuda"])
def tester(request, monkeypatch, capsys):
    if request.param == "simulated":
        simulated_cuda_graph.install(monkeypatch)
        return GraphTester("cpu", monkeypatch, capsys)
    if not torch.cuda.is_available():
        pytest.skip("no cuda device")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return GraphTester("cuda", monkeypatch, capsys)


def assert_matches_eager_run():
    actual, expected = read_checkpoint("run"), read_checkpoint("eager")
    torch.testing.assert_close(actual["agent"], expected["agent"], rtol=1e-3, atol=2e-5)
    for actual_row, expected_row in zip(actual["rows"], expected["rows"], strict=True):
        assert actual_row | {"seconds": 0} == pytest.approx(expected_row | {"seconds": 0}, rel=0.02, abs=1e-3)


# The learning rate is annealed in all of them.
ALGORITHMS = {
    "ppo": (ppo, dict(env="Pendulum-v1", ent_coef=0.05, anneal_ent=True, target_kl=1e-5, update_epochs=3)),
    "a2c": (a2c_multiprocess, dict(ent_coef=0.05, anneal_ent=True)),
    "dqn": (dqn, dict(target_network_frequency=12, tau=0.5)),
    "ddpg": (ddpg, {}),
    "td3": (ddpg, dict(td3=True)),
    "sac": (sac, dict(policy_frequency=2)),
}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_algorithm_matches_eager_run(tester, algorithm):
    script, overrides = ALGORITHMS[algorithm]
    tester.train_both(script, eval_sampled=True, **overrides)
    assert_matches_eager_run()
    assert read_json("eval.json")["mean_return"] == pytest.approx(read_json("eval.json", "eager")["mean_return"], 1e-3)
    assert "eagerly" not in tester.stderr
    assert tester.replay_counts["update"] >= 10
    assert tester.replay_counts["actor"] >= 80


@pytest.mark.parametrize("tester", ["cuda"], indirect=True)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_compiled_algorithm_matches_eager_run(tester, algorithm):
    script, overrides = ALGORITHMS[algorithm]
    tester.train_both(script, compile=True, hidden=(64, 64), eval_episodes=0, **overrides)
    assert_matches_eager_run()
    assert "eagerly" not in tester.stderr
    assert tester.replay_counts["update"] >= 10


@pytest.mark.parametrize("script", ["ppo", "sac"], indirect=True)
def test_image_run_matches_eager_run(tester, script):
    # Adam amplifies rounding in near-zero gradients up to the learning rate, so keep that small.
    overrides = dict(total_timesteps=48, eval_episodes=0, learning_rate=1e-4)
    if script is sac:
        overrides |= dict(policy_frequency=1, batch_size=4, learning_starts=12)
    tester.train_both(script, **overrides, **select_env(script, "Pixels"))
    assert_matches_eager_run()
    assert "eagerly" not in tester.stderr
    assert tester.replay_counts["update"] >= 5


def count_eager_calls(owner, name, calls, monkeypatch):
    """Count the calls of a method that run in Python. A traced call runs only as part of a graph."""
    method = getattr(owner, name)

    def count_and_call(*arguments):
        if not torch.compiler.is_compiling():
            calls[name] += 1
        return method(*arguments)

    monkeypatch.setattr(owner, name, count_and_call)


@off_policy_scripts
def test_sampling_and_normalization_are_inside_the_update_graph(tester, script, monkeypatch):
    """The buffer grows and wraps around, and the statistics change, after the capture."""
    calls = Counter()
    calls_by_mode = {False: Counter(), True: Counter()}
    count_eager_calls(script.ReplayBuffer, "sample", calls, monkeypatch)
    count_eager_calls(script.ObservationNormalizer, "__call__", calls, monkeypatch)
    call_update = script.GraphedUpdate.__call__

    def count_calls_in_update(update, agent, optimizer, batch, schedule_value, config):
        calls.clear()
        metrics = call_update(update, agent, optimizer, batch, schedule_value, config)
        calls_by_mode[config.cuda_graphs].update(calls, update=1)
        return metrics

    monkeypatch.setattr(script.GraphedUpdate, "__call__", count_calls_in_update)
    tester.train_both(script, buffer_size=100, eval_episodes=0)

    update_count = calls_by_mode[False]["update"]
    assert calls_by_mode[False] == dict.fromkeys(["update", "sample", "__call__"], update_count)
    assert calls_by_mode[True] == {"update": update_count}
    assert tester.replay_counts["update"] >= update_count - 4  # two warm-up calls for each of at most two graphs
    assert "eagerly" not in tester.stderr
    assert_matches_eager_run()


@off_policy_scripts
def test_untraceable_sample_runs_eagerly_and_the_update_is_still_replayed(tester, script, monkeypatch):
    class NumpySamplingBuffer(script.ReplayBuffer):
        def sample(self, count, policy):
            index = np.random.randint(len(self), size=count)
            return self.fetch(torch.from_numpy(index).to(self.device), policy)

    monkeypatch.setattr(script.Config, "replay_class", NumpySamplingBuffer)
    tester.train_both(script, eval_episodes=0)
    assert_matches_eager_run()
    assert tester.stderr.count("eagerly") == tester.stderr.count("so sampling runs eagerly") == 1
    assert tester.replay_counts["update"] >= 30


def test_resume_with_and_without_graphs_matches_eager_run(tester):
    tester.train_both(dqn, total_timesteps=64, eval_episodes=0)
    for total_timesteps, cuda_graphs in (96, False), (160, True):
        tester.replay_counts.clear()
        resume_run(dqn, "eager", total_timesteps=total_timesteps)
        resume_run(dqn, "run", total_timesteps=total_timesteps, cuda_graphs=cuda_graphs)
        assert bool(tester.replay_counts["update"]) == cuda_graphs
    assert_matches_eager_run()


def test_policy_can_be_copied_and_pickled_during_a_run(tester):
    def compare_copies(row, policy):
        observation = policy.spaces.observation_space.sample().clip(-1, 1)
        for duplicate in copy.deepcopy(policy), pickle.loads(pickle.dumps(policy)):
            assert duplicate(observation) == policy(observation)

    tester.instrument(dqn)
    train_short(dqn, compare_copies, device=tester.device, cuda_graphs=True, learning_starts=64)
    assert tester.replay_counts["actor"]


def test_finished_run_releases_its_graphs(tester):
    tester.instrument(dqn)
    policy = train_short(dqn, device=tester.device, cuda_graphs=True, eval_episodes=0)
    assert tester.replay_counts["update"]
    parameter = weakref.ref(next(policy.actor.parameters()))
    del policy
    gc.collect()
    assert parameter() is None


def edit_loss(*lines):
    """An edit that inserts lines before a2c_multiprocess.py's backward pass."""
    return "    loss.backward()\n", "".join(f"    {line}\n" for line in [*lines, "loss.backward()"])


def edit_loop(*lines):
    anchor = "            metrics = update_fn("
    return anchor, "".join(f"            {line}\n" for line in lines) + anchor


def edit_agent(line):
    anchor = "        self.advantage_normalizer = "
    return anchor, f"        {line}\n{anchor}"


COUNTER = [edit_agent("self.count = 0"), edit_loss("agent.count += 1", "loss = loss + agent.count * value.mean()")]
CHANGED_FIELD = [edit_loop("config.vf_coef = 0.5 if run.step < 96 else 30.0")]
DROPOUT = [("else features).squeeze", "else nn.functional.dropout(features, 0.5, self.training)).squeeze")]
PREVIOUS_BATCH = [
    edit_agent("self.previous = None"),
    edit_loss(
        "if agent.previous is not None:",
        "    loss = loss + 9 * (value - agent.previous).square().mean()",
        "agent.previous = batch['target']",
    ),
]
HOOK = [edit_agent("self.critic[0].weight.register_hook(lambda gradient: gradient * (random.random() - 0.5))")]

# name: (edits, whether the update must still be replayed)
EDITS = {
    "python_counter": (COUNTER, False),
    "field_changes_in_mid_run": (CHANGED_FIELD, True),
    "python_random": ([edit_loss("loss = loss + 9 * random.random() * value.mean()")], False),
    "numpy_random": ([edit_loss("loss = loss + 9 * np.random.rand() * value.mean()")], False),
    "cpu_generator": ([edit_loss("loss = loss + 9 * torch.rand(()) * value.mean()")], False),
    "item": ([edit_loss("loss = loss + value_loss.item() * value.mean()")], False),
    "boolean_mask": ([edit_loss("loss = loss + 9 * value[batch['advantage'] > 0].sum()")], False),
    "branch": ([edit_loss("if batch['action'].sum() % 2:", "    loss = loss + 9 * value.mean()")], False),
    "dropout": (DROPOUT, True),
    "other_optimizer": ([("torch.optim.AdamW(", "torch.optim.RAdam("), (", fused=True", "")], False),
    "keeps_previous_batch": (PREVIOUS_BATCH, False),
    "gradient_hook": (HOOK, False),
    "optimizer_reset": ([edit_loop("if run.step == 64:", "    optimizer.state.clear()")], True),
}


@pytest.mark.parametrize("name", EDITS)
def test_edited_copy_matches_eager_run(tester, name):
    edits, is_replayed = EDITS[name]
    script = import_edited_copy(a2c_multiprocess, *edits)
    script.GraphedActor = lambda *_: None  # the edits concern only the update
    with torch._dynamo.config.patch(recompile_limit=2):  # the counter reaches any limit
        tester.train_both(script, eval_episodes=0, total_timesteps=256)
    assert_matches_eager_run()
    if is_replayed:
        assert "eagerly" not in tester.stderr
        assert tester.replay_counts["update"] >= 10
    elif tester.device == "cuda":  # the simulation cannot tell host tensors from device tensors
        assert tester.replay_counts["update"] or "runs eagerly" in tester.stderr


@pytest.mark.parametrize("edits", [COUNTER, CHANGED_FIELD], ids=["python_counter", "field_changes_in_mid_run"])
def test_comparison_fails_for_a_capture_without_tracing(tester, edits):
    """The negative control: without Dynamo's guards, a replay keeps the Python values of the capture."""
    script = import_edited_copy(a2c_multiprocess, *edits)

    class BareCapture:
        def __init__(self, function, name, config, device):
            self.function = function
            self.cuda_graph = script.CudaGraphFunction(self.call_with_tensors, name, [0, 1, 2, 3, 4], device)

        def __call__(self, batch, agent, ent_coef, config):
            self.context = (list(batch), agent, config)
            outputs = self.cuda_graph(*batch.values(), ent_coef)
            return dict(zip(self.metric_names, outputs))

        def call_with_tensors(self, *tensors):
            names, agent, config = self.context
            metrics = self.function(dict(zip(names, tensors)), agent, tensors[-1], config)
            self.metric_names = list(metrics)
            return list(metrics.values())

    script.TracedFunction = BareCapture
    script.GraphedActor = lambda *_: None
    tester.train_both(script, eval_episodes=0, total_timesteps=256)
    assert tester.replay_counts["update"] >= 10
    torch.testing.assert_close(
        read_checkpoint()["rows"][1]["value_loss"], read_checkpoint("eager")["rows"][1]["value_loss"]
    )
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_eager_run()
