"""--compile computes what the eager update does. test_cuda_graphs.py traces every algorithm, and compiles on a GPU."""

import re
import shutil
import sys

import pytest
import torch
import torch._inductor
from support import import_edited_copy, read_checkpoint, resume_run, select_env, train_short

import dqn
import ppo
import sac

COMPILER = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
SCHEDULES = {  # values that change during a run, which a trace could freeze
    "a2c_multiprocess": dict(ent_coef=0.05, anneal_ent=True),
    "sac": dict(policy_frequency=2),
}


@pytest.fixture
def traced_graphs(monkeypatch):
    """The update graphs that Dynamo traces. They run uncompiled, since generating C++ takes long."""
    graphs = []

    def record_graph(graph, inputs, options):
        if torch.is_grad_enabled():  # action selection runs under no_grad
            graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch._inductor, "compile", record_graph)
    return graphs


def assert_compiled_matches_eager(script, capsys, **overrides):
    """Return the compiled run's stderr."""
    train_short(script, compile=True, total_timesteps=256, **overrides)
    stderr = capsys.readouterr().err
    train_short(script, run_dir="eager", total_timesteps=256, **overrides)
    torch.testing.assert_close(read_checkpoint()["agent"], read_checkpoint("eager")["agent"], rtol=1e-3, atol=1e-5)
    return stderr


@pytest.mark.parametrize("script", SCHEDULES, indirect=True)
def test_annealed_values_need_no_new_graph(script, traced_graphs, capsys):
    assert "eagerly" not in assert_compiled_matches_eager(script, capsys, **SCHEDULES[script.SCRIPT])
    assert 1 <= len(traced_graphs) <= 2


def test_resume_may_switch_compilation(traced_graphs):
    for run_dir, (first, second) in {"a": (True, False), "b": (False, True), "eager": (False, False)}.items():
        train_short(dqn, run_dir=run_dir, compile=first)
        resume_run(dqn, run_dir, total_timesteps=128, compile=second)
    for run_dir in "a", "b":
        actual, expected = read_checkpoint(run_dir)["agent"], read_checkpoint("eager")["agent"]
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_untraceable_update_reports_the_cause_and_runs_eagerly(traced_graphs, capsys):
    line = "    features = features.detach()"
    script = import_edited_copy(sac, (line, "    if q.mean() > 0:\n        alpha = 2 * alpha\n" + line))
    assert re.search("eagerly: .*Data-dependent branching", assert_compiled_matches_eager(script, capsys))


@pytest.mark.skipif(not shutil.which(COMPILER), reason="no C++ compiler")
def test_inductor_matches_eager_run(capsys):
    """With gradients near Adam's epsilon, an error in their magnitude shows in the weights."""
    assert "eagerly" not in assert_compiled_matches_eager(ppo, capsys, max_grad_norm=1e-4)


def test_changed_field_and_new_batch_key_are_traced_again(traced_graphs, capsys):
    backward = "    loss.backward()\n"
    penalty = "    if 'weight' in minibatch:\n        loss = loss + (minibatch['weight'] * value).mean()\n"
    update = "            metrics = (config.update_fn or update)("
    change = "            if run.step >= 128:\n                config.vf_coef = 3.0\n"
    change += "                batch['weight'] = torch.full_like(batch['target'], 5)\n"
    script = import_edited_copy(ppo, (backward, penalty + backward), (update, change + update))
    assert "eagerly" not in assert_compiled_matches_eager(script, capsys, max_grad_norm=1e-4)
    assert len(traced_graphs) == 2


def test_frozen_temperature_is_traced(traced_graphs, capsys):
    train_short(sac, compile=True, autotune=False, policy_frequency=1, **select_env(sac, "Probe"))
    assert "eagerly" not in capsys.readouterr().err
    assert traced_graphs


def test_runs_in_one_process_do_not_share_the_recompile_limit(traced_graphs, capsys):
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in 3, 4:
            train_short(dqn, compile=True, hidden=(size,), run_dir=f"run{size}", eval_episodes=0)
    assert "eagerly" not in capsys.readouterr().err
    assert len(traced_graphs) == 2


def test_gradient_accumulation_matches_eager_run(traced_graphs, capsys):
    step = "    optimizer.step()\n    optimizer.zero_grad()\n"
    alternate = "    agent.is_odd = not getattr(agent, 'is_odd', False)\n    if not agent.is_odd:\n"
    alternate += "        optimizer.step()\n        optimizer.zero_grad()\n"
    assert_compiled_matches_eager(import_edited_copy(ppo, (step, alternate)), capsys)


@pytest.mark.parametrize("optimizer", ["AdamW(amsgrad=True, params=", "Adam(weight_decay=0.1, params="])
def test_unsupported_adam_option_runs_eagerly(optimizer, traced_graphs, capsys):
    script = import_edited_copy(dqn, ("Adam(agent.parameters(), ", f"{optimizer}agent.parameters(), lr="))
    assert "eagerly" in assert_compiled_matches_eager(script, capsys)


def test_missing_compiler_is_reported_once_per_function_and_runs_eagerly(capsys, monkeypatch):
    def fail_to_compile(*_):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch._inductor, "compile", fail_to_compile)
    warnings = re.findall(r"warning: (\S+) .*No working C\+\+ compiler", assert_compiled_matches_eager(dqn, capsys))
    assert warnings == ["Actor.act", "update_q_network"]
