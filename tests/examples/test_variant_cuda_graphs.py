"""With CUDA graphs, a variant replays its update and ends with the weights of the eager run."""

import pytest
import simulated_cuda_graph
import torch
from support import make_argv, read_checkpoint
from variant_runs import VARIANTS, run_variant

# Tracing is slow, so the simulation covers only the variants that replace the traced sampling or update.
CUSTOM_UPDATES = ["ae_ddpg", "demonstrations_sac", "primal_dual_ddpg", "prioritized_dqn", "recurrent_ppo"]


def assert_graphed_run_matches_eager_run(name, device, monkeypatch, capsys):
    script, overrides = VARIANTS[name]
    replayed_functions = []
    call = script.CudaGraphFunction.__call__

    def record_replay(function, *inputs):
        outputs = call(function, *inputs)
        if function.graph is not None:
            replayed_functions.append(function.name)
        return outputs

    monkeypatch.setattr(script.CudaGraphFunction, "__call__", record_replay)
    overrides = overrides | {"device": device, "eval_episodes": 0}
    if script.SCRIPT == "sac":
        overrides["policy_frequency"] = 1  # one graph instead of two
    if name in ("bfloat16_ppo", "multi_input_ppo"):
        overrides["learning_rate"] = 1e-4  # Adam amplifies rounding errors in a CNN's near-zero gradients

    run_variant(name, *make_argv(script, run_dir="eager", **overrides), "--no-cuda-graphs")
    run_variant(name, *make_argv(script, run_dir="graphed", **overrides), "--cuda-graphs")

    assert "eagerly" not in capsys.readouterr().err
    assert sum(function_name.startswith("update") for function_name in replayed_functions) >= 5
    expected = read_checkpoint("eager")["agent"]
    torch.testing.assert_close(read_checkpoint("graphed")["agent"], expected, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", CUSTOM_UPDATES)
def test_simulated_graphs_match_the_eager_run(name, monkeypatch, capsys):
    script, _ = VARIANTS[name]
    simulated_cuda_graph.install(monkeypatch)
    monkeypatch.setattr(script, "uses_cuda_graphs", lambda config, device: config.cuda_graphs)

    assert_graphed_run_matches_eager_run(name, "cpu", monkeypatch, capsys)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
@pytest.mark.parametrize("name", VARIANTS)
def test_cuda_graphs_match_the_eager_run(name, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)

    assert_graphed_run_matches_eager_run(name, "cuda", monkeypatch, capsys)
