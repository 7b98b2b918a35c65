"""Every script on batched simulators: Gymnasium's vector envs, and the conventions of the GPU simulators."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from counting_simulator import CountingSimulator
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from support import (
    ROOT,
    are_tensors_equal,
    has_continuous_actions,
    make_argv,
    make_spaces,
    off_policy_scripts,
    on_policy_scripts,
    read_checkpoint,
    read_json,
    read_metrics,
    resume_run,
    select_env,
    train_and_evaluate,
    train_short,
)
from vector_envs import TorchTracking

import dqn
import ppo
import sac

TRACKING = f"{ROOT / 'tests/envs/vector_envs.py'}:TorchTracking"
LENGTHS = np.array([2, 3, 7])
CONVENTIONS = {
    "next_step": dict(mode="NextStep"),
    "next_step_torch": dict(mode="NextStep", device="cpu"),
    "ale": {},
    "maniskill": dict(final_obs_key="final_observation", device="cpu"),
    "isaac_lab": dict(final_obs_key=None, device="cpu"),
}


def train_counting(script, env_kwargs=None, **overrides):
    env_kwargs = {"continuous": has_continuous_actions(script)} | (env_kwargs or {})
    fields = dict(env=CountingSimulator, env_kwargs=env_kwargs, num_envs=6, total_timesteps=288)
    return train_short(script, **fields | dict(norm_obs=False, norm_reward=False) | overrides)


def record_batches(script, monkeypatch):
    """Replace the update. Return a function that concatenates its batches, as arrays."""
    batches = []

    def record_batch(agent, optimizer, batch, *arguments):
        batches.append(batch)
        return {}

    monkeypatch.setattr(script, "update_q_network" if script is dqn else "update", record_batch)
    return lambda: {name: torch.cat([batch[name] for batch in batches]).cpu().numpy() for name in batches[0]}


@off_policy_scripts
@pytest.mark.parametrize("eval_interval", [0, 60])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_replay_holds_no_transition_across_a_reset(script, convention, eval_interval, monkeypatch):
    get_columns = record_batches(script, monkeypatch)
    train_counting(script, CONVENTIONS[convention], n_step=3, gamma=0.5, recency=1, eval_interval=eval_interval)
    columns = get_columns()
    env_index, episode, t = columns["observation"].T.astype(int)
    length = LENGTHS[env_index % 3]
    step_count = np.round(-np.log2(columns["discount"]))
    assert set(step_count) == {1, 2, 3}
    assert (t + step_count <= length).all()
    is_last = t + step_count == length
    next_t = t + step_count - is_last * (convention == "isaac_lab")  # without it, the last known observation
    np.testing.assert_array_equal(columns["next_observation"], np.column_stack([env_index, episode, next_t]))
    np.testing.assert_array_equal(columns["reward"], 2 - 2 * columns["discount"])
    np.testing.assert_array_equal(columns["terminated"], is_last & (env_index % 2 == 0))


@on_policy_scripts
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_value_targets_use_no_transition_across_a_reset(script, convention, monkeypatch):
    class TimeCritic(torch.nn.Module):
        def forward(self, observation):
            return 10 * observation[:, 2:]

    class Agent(script.Agent):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.critic = TimeCritic()

    get_columns = record_batches(script, monkeypatch)
    monkeypatch.setattr(script.Config, "agent_class", Agent)
    train_counting(script, CONVENTIONS[convention], gamma=1, gae_lambda=0)
    columns = get_columns()
    env_index, _, t = columns["observation"].T.astype(int)
    assert len(t) == 288
    assert (t < LENGTHS[env_index % 3]).all()
    is_last = t + 1 == LENGTHS[env_index % 3]
    next_value = 10 * (t + 1 - is_last * (convention == "isaac_lab"))
    np.testing.assert_allclose(columns["target"], 1 + next_value * ~(is_last & (env_index % 2 == 0)))


@pytest.mark.parametrize("script", ["ppo", "sac"], indirect=True)
@pytest.mark.parametrize("is_simulator_on_device", [False, True])
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_simulator_on_either_side_of_the_device_boundary(script, mode, is_simulator_on_device, device):
    env_kwargs = dict(mode=mode, device=device if is_simulator_on_device else None)
    train_counting(script, env_kwargs, device=device, total_timesteps=96, eval_episodes=6, track_info=["t"])
    assert read_json("eval.json")["mean_return"] == read_json("eval.json")["info_t"] == LENGTHS.mean()


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_evaluation_does_not_favour_short_episodes(convention):
    train_counting(ppo, CONVENTIONS[convention], eval_episodes=30, track_info=["t", "t:sum", "t:max"])
    result = read_json("eval.json")
    assert (result["episodes"], result["cut"]) == (30, 0)
    assert result["mean_return"] == result["info_t"] == result["info_t_max"] == LENGTHS.mean()
    assert result["info_t_sum"] == pytest.approx((LENGTHS * (LENGTHS + 1) / 2).mean())


def test_evaluation_with_fewer_episodes_than_envs_spreads_over_the_envs():
    train_counting(ppo, dict(lengths=[1] * 10 + [9] * 10), num_envs=20, eval_episodes=4)
    assert read_json("eval.json")["mean_return"] == 5


def test_evaluation_of_endless_episodes_stops_at_eval_max_steps():
    train_counting(ppo, dict(lengths=[-1]), eval_episodes=4, eval_max_steps=9)
    result = read_json("eval.json")
    assert (result["mean_return"], result["cut"]) == (9, 4)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("length", [1, 20])
def test_lockstep_episodes_finish_despite_frequent_evaluations(mode, length):
    train_counting(dqn, dict(mode=mode, lengths=[length]), eval_interval=12, eval_max_steps=1000)
    rows = read_metrics()
    assert {row["episode_return"] for row in rows} - {None} == {length}
    assert {row["episode_length"] for row in rows} - {None} == {length}
    assert sum(row["eval_return"] == length for row in rows) >= 3


@pytest.mark.parametrize("script", ["ppo", "a2c_multiprocess", "ddpg", "sac"], indirect=True)
def test_simulator_is_built_once_for_training_evaluation_and_best(script, monkeypatch):
    monkeypatch.setattr(TorchTracking, "instance_count", 0)
    train_short(script, env=TRACKING, env_kwargs={"single_instance": True}, eval_interval=32)
    assert read_checkpoint("run/best", "policy.pt")["step"] in (32, 64)
    monkeypatch.setattr(TorchTracking, "instance_count", 0)
    resume_run(script, env=TRACKING, total_timesteps=160, num_envs=4)
    result = read_json("eval.json")
    assert result["step"] == 160
    monkeypatch.setattr(TorchTracking, "instance_count", 0)
    policy = script.load("run")
    assert policy(np.zeros(48, np.float32)).shape == (12,)
    assert TorchTracking.instance_count == 0


def test_eval_command_repeats_the_final_evaluation(capsys):
    ppo.main(make_argv(ppo, env=TRACKING, num_workers=1))  # a worker finds out what the env is
    final_line = capsys.readouterr().out.splitlines()[-2]
    ppo.main(["--eval", "run", "--env", TRACKING, "--num-workers", "0"])
    assert capsys.readouterr().out.splitlines() == [final_line]


def test_eval_env_kwargs_build_a_second_simulator():
    train_counting(ppo, dict(lengths=[2]), eval_env_kwargs=dict(lengths=[5]), eval_interval=96)
    assert (read_metrics()[-1]["episode_return"], read_json("eval.json")["mean_return"]) == (2, 5)


def test_instance_sets_num_envs_and_stays_open():
    simulator = CountingSimulator(3)
    policy = train_short(ppo, env=simulator)
    assert read_json("config.json")["num_envs"] == 3
    assert sorted(ppo.evaluate(policy, simulator, episodes=3)) == LENGTHS.tolist()
    assert not simulator.is_closed


@pytest.mark.parametrize("script", ["ppo", "sac"], indirect=True)
def test_same_seed_gives_same_weights(script):
    for run_dir in "first", "second":
        train_short(script, env=TorchTracking, run_dir=run_dir, eval_interval=32)
    assert are_tensors_equal(read_checkpoint("first")["agent"], read_checkpoint("second")["agent"])


@pytest.mark.parametrize("mode", [gym.vector.AutoresetMode.NEXT_STEP, gym.vector.AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "script, env_name", [("sac", "Probe"), ("dqn", "Pixels"), ("ppo", "OffsetDiscrete")], indirect=["script"]
)
def test_sync_vector_env_trains(script, env_name, mode):
    config = script.Config(**select_env(script, env_name))

    def make_simulator(num_envs):
        return gym.vector.SyncVectorEnv([lambda: script.make_env(config)] * num_envs, autoreset_mode=mode)

    policy = train_short(script, env=make_simulator, total_timesteps=32)
    assert str(policy.spaces) == str(script.Spaces(script.make_env(config)))
    assert read_json("eval.json")["episodes"] == 2


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (20, 20, 3), np.uint8),
        Box(0, 1, (2, 16, 16, 3)),
        Box(-1e9, 1e9, (2, 3), np.float64),
        Dict(a=Discrete(3, start=-1), b=Tuple([MultiDiscrete([2, 4], start=[1, 0]), MultiBinary(2), Box(0, 1, ())])),
    ],
)
def test_batch_encoding_equals_the_encoding_of_each_observation(space):
    spaces = make_spaces(ppo, space, Discrete(2))
    batch_space = gym.vector.utils.batch_space(space, 5)
    batch = batch_space.sample()
    expected = np.array([spaces.encode(each) for each in gym.vector.utils.iterate(batch_space, batch)])
    torch.testing.assert_close(spaces.encode_batch(batch), torch.from_numpy(expected), rtol=0, atol=0)


def test_make_vec_cartpole_is_learned():
    fields = dict(env="gymnasium:make_vec", env_kwargs={"id": "CartPole-v1"}, num_envs=128, total_timesteps=60_000)
    assert train_and_evaluate(ppo, **fields) > 200


@pytest.mark.parametrize("declared_mode", ["SameStep", "same_step", "same-step"])
def test_autoreset_mode_can_be_declared_as_a_string(declared_mode, capsys):
    train_counting(ppo, dict(declared_mode=declared_mode))
    assert "same-step autoreset" in capsys.readouterr().out


@pytest.mark.parametrize("mode, flag", [("SameStep", "same-step"), ("NextStep", "NEXT_STEP")])
def test_undeclared_autoreset_mode_needs_the_flag(mode, flag, tmp_path):
    env_kwargs = dict(mode=mode, declared_mode=None)
    with pytest.raises(ppo.UsageError, match="Pass --autoreset-mode"):
        train_counting(ppo, env_kwargs)
    assert list(tmp_path.iterdir()) == []
    train_counting(ppo, env_kwargs, autoreset_mode=flag, eval_episodes=6)
    assert read_json("eval.json")["mean_return"] == LENGTHS.mean()


@pytest.mark.parametrize("lengths", [[2, 3, 7], [4]], ids=["staggered", "lockstep"])
def test_wrong_next_step_flag_is_detected(lengths):
    env_kwargs = dict(declared_mode=None, final_obs_key=None, lengths=lengths)
    with pytest.raises(ppo.TrainingError, match="was no reset"):
        train_counting(ppo, env_kwargs, autoreset_mode="next-step")


def make_normalized_simulator(num_envs):
    return gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", num_envs))


@pytest.mark.parametrize(
    "fields, pattern",
    [
        (dict(env=CountingSimulator, autoreset_mode="next-step"), "but the simulator declares"),
        (dict(env=CountingSimulator, autoreset_mode="soon"), "must be same-step or next-step"),
        (dict(env=CountingSimulator, env_kwargs={"declared_mode": "Disabled"}), "not Disabled"),
        (dict(env=CountingSimulator, env_kwargs={"num_envs": 5}), "as --num-envs"),
        (dict(env=CountingSimulator, env_kwargs={"typo": 5}), "Check --env and --env-kwargs"),
        (dict(env=lambda num_envs: CountingSimulator(5)), "has 5 envs, but --num-envs is 2"),
        (dict(env=lambda num_envs: gym.make("CartPole-v1")), "single_observation_space"),
        (dict(env=lambda: gym.make_vec("CartPole-v1", 2)), "take num_envs"),
        (dict(env=make_normalized_simulator), "NormalizeObservation: remove it"),
    ],
)
def test_unusable_simulator_is_rejected(fields, pattern):
    with pytest.raises(ppo.UsageError, match=pattern):
        train_short(ppo, **fields)


@pytest.mark.parametrize(
    "result_index, value, pattern",
    [
        (0, np.float32([[0, 0, 0], [0, np.inf, 0]]), "env 1 returned a NaN or infinite observation"),
        (0, np.zeros((2, 4), np.float32), "do not fit"),
        (1, np.float32([0, np.nan]), "env 1 returned a NaN or infinite reward"),
        (1, np.zeros((2, 3)), "one scalar per env"),
    ],
)
def test_invalid_step_result_is_reported_and_the_run_is_saved(result_index, value, pattern):
    class FaultySimulator(CountingSimulator):
        def step(self, action):
            result = list(super().step(action))
            if self.state[0, 1] > 5:
                result[result_index] = value
            return tuple(result)

    with pytest.raises(ppo.TrainingError, match=pattern):
        train_short(ppo, env=FaultySimulator)
    assert read_checkpoint()["step"] == 16


def test_defaults_scale_with_many_envs_and_given_values_stay(script, capsys):
    def stop_training(row, policy):
        return True

    env_kwargs = {"continuous": has_continuous_actions(script)}
    fields = dict(env=CountingSimulator, env_kwargs=env_kwargs, num_envs=256, eval_episodes=0, hidden=(8,))
    script.train(script.Config(**fields, run_dir="derived"), stop_training)
    derived = read_json("config.json", "derived")
    assert derived["total_timesteps"] >= 1000 * 256
    assert derived.get("updates_per_step", 0) * 256 <= 16
    assert "gradient step" in capsys.readouterr().out

    default_total = int(script.Config().total_timesteps)
    script.train(script.Config(**fields, total_timesteps=default_total, run_dir="given"), stop_training)
    assert read_json("config.json", "given")["total_timesteps"] == default_total


def test_defaults_are_unchanged_with_few_envs():
    config = sac.Config(num_envs=sac.MANY_ENVS - 1)
    sac.validate_config(config)
    assert (config.batch_size, config.updates_per_step) == (sac.Config.batch_size, sac.Config.updates_per_step)
