"""The replay buffer of dqn.py, ddpg.py and sac.py."""

import contextlib
import copy
import itertools
import sys
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from support import (
    build_env,
    has_continuous_actions,
    make_short_config,
    make_spaces,
    off_policy_scripts,
    read_checkpoint,
    resume_run,
    select_env,
    train_short,
)

import dqn
import sac

GAMMA = 0.9
CPU = torch.device("cpu")


class Transition(NamedTuple):
    action: np.ndarray
    reward: float
    next_state: int
    terminated: bool
    truncated: bool


class TransitionRecorder(gym.Env):
    """Terminates and truncates at random. Each state is a unique index into `transitions`.

    transitions[state] is the Transition that left the state, or None if no step has left it.
    Every feature of an observation equals the state.
    """

    transitions = None  # a list that all instances share, set by the test

    def __init__(self, continuous=False, feature_count=1, boundary_probability=0.15):
        self.boundary_probability = boundary_probability
        self.observation_space = Box(0, 1e6, (feature_count,))
        self.action_space = Box(-1, 1, (2,)) if continuous else Discrete(3)
        self.observation_buffer = np.zeros(feature_count, np.float32)  # reused, as in an emulator

    def enter_new_state(self):
        self.state = len(self.transitions)
        self.transitions.append(None)
        self.observation_buffer[:] = self.state

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.enter_new_state()
        return self.observation_buffer, {}

    def step(self, action):
        previous_state = self.state
        reward = self.np_random.normal()
        terminated, truncated = self.np_random.random(2) < self.boundary_probability
        self.enter_new_state()
        self.transitions[previous_state] = Transition(action, reward, self.state, terminated, truncated)
        return self.observation_buffer, reward, terminated, truncated, {}


@pytest.fixture
def transitions(monkeypatch):
    monkeypatch.setattr(TransitionRecorder, "transitions", [])
    return TransitionRecorder.transitions


def compute_expected_row(transitions, state, n_step, greedy_action=None):
    """Return the replay row for `state`. Any action other than `greedy_action` truncates the return."""
    row = {"action": transitions[state].action, "reward": 0.0, "discount": 1.0}
    for _ in range(n_step):
        transition = transitions[state]
        state = transition.next_state
        row["reward"] += row["discount"] * transition.reward
        row["discount"] *= GAMMA
        if transition.terminated or transition.truncated:
            break
        next_transition = transitions[state]
        if greedy_action is not None and next_transition and next_transition.action != greedy_action:
            break
    return row | {"next_observation": state, "terminated": transition.terminated}


def assert_rows_match_transitions(rows, transitions, n_step, greedy_action=None):
    columns = {name: column.numpy() for name, column in rows.items()}
    for name in "observation", "next_observation":
        assert (columns[name] == columns[name][:, :1]).all(), f"{name} mixes the features of several states"
        columns[name] = columns[name][:, 0]
    states = columns.pop("observation").astype(int)
    expected_rows = [compute_expected_row(transitions, state, n_step, greedy_action) for state in states]
    assert columns.keys() == expected_rows[0].keys()
    for name, column in columns.items():
        expected = np.reshape([row[name] for row in expected_rows], column.shape)
        np.testing.assert_allclose(column, expected, rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("num_envs", [1, 2, 3, 4])
@pytest.mark.parametrize(
    "script, n_step",
    [("dqn", 1), ("dqn", 3), ("dqn", 7), ("ddpg", 1), ("ddpg", 2), ("sac", 1), ("sac", 3)],
    indirect=["script"],
)
def test_sampled_rows_match_env_transitions(script, n_step, num_envs, transitions, monkeypatch):
    buffer_size = 23
    batches = []

    def record_batch(agent, optimizer, batch, *args):
        batches.append(batch)
        return {}

    def select_action_zero(actor, observation, deterministic):
        return torch.zeros(len(observation), 1, dtype=torch.int64)

    monkeypatch.setattr(script, "update_q_network" if script is dqn else "update", record_batch)
    greedy_action = None
    if script is dqn:
        greedy_action = 0
        monkeypatch.setattr(dqn.Actor, "act", select_action_zero)
        monkeypatch.setattr(dqn, "compute_epsilon", lambda step, config: 0.4)
    train_short(
        script,
        env=TransitionRecorder,
        env_kwargs={"continuous": has_continuous_actions(script)},
        seed=num_envs,
        num_envs=num_envs,
        total_timesteps=150,
        buffer_size=buffer_size,
        learning_starts=0,
        n_step=n_step,
        gamma=GAMMA,
        norm_obs=False,
        norm_reward=False,
        eval_episodes=0,
    )

    rows = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    assert len(rows["observation"].unique()) > 2 * buffer_size  # the ring buffer has wrapped around at least twice
    assert_rows_match_transitions(rows, transitions, n_step, greedy_action)


def make_policy_and_replay(script, spaces, **config_fields):
    config = script.Config(**config_fields)
    policy = script.Policy(script.Actor(spaces, config), spaces, CPU, config)
    return policy, script.ReplayBuffer(spaces, config)


class Collector:
    """Records random actions in dqn.py's replay buffer, which returns its rows without normalization."""

    def __init__(self, exit_stack, **config_fields):
        defaults = dict(env=TransitionRecorder, num_workers=0, gamma=GAMMA, norm_obs=False, norm_reward=False)
        self.config_fields = defaults | config_fields
        self.config = dqn.Config(**self.config_fields)
        env_indices = range(self.config.num_envs)
        self.envs = exit_stack.enter_context(contextlib.closing(dqn.SubprocVecEnv(self.config, env_indices)))
        self.envs.build(list(env_indices), CPU)
        self.policy, self.replay = make_policy_and_replay(dqn, self.envs.spaces, **self.config_fields)

    def step_envs(self):
        """Return the arguments of ReplayBuffer.record() for one step."""
        observation = self.envs.observation
        action = torch.randint(3, (self.config.num_envs, 1))
        return observation, action, self.envs.step(action)

    def record_steps(self, step_count):
        for _ in range(step_count):
            self.replay.record(*self.step_envs())

    def fetch_rows(self, selection=slice(None)):
        """Return the valid rows, oldest first."""
        row_indices = torch.arange(self.replay.first_index, self.replay.insert_count)[selection]
        return self.replay.fetch(row_indices % self.replay.capacity, self.policy)

    def assert_samples_cover_valid_rows(self):
        samples = self.replay.sample(20_000, self.policy)
        assert torch.equal(samples["observation"].unique(), self.fetch_rows()["observation"].unique())


@pytest.fixture
def make_collector(transitions):
    torch.manual_seed(0)
    with contextlib.ExitStack() as exit_stack:
        yield lambda **config_fields: Collector(exit_stack, **config_fields)


def assert_rows_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("num_envs, n_step", [(1, 1), (3, 3)])
def test_rows_match_env_transitions_when_short_episodes_evict_rows_early(num_envs, n_step, make_collector, transitions):
    """An observation takes 256 kB, and 75% of the steps end an episode, which stores a second one."""
    env_kwargs = {"feature_count": 2**16, "boundary_probability": 0.5}
    collector = make_collector(env_kwargs=env_kwargs, num_envs=num_envs, n_step=n_step, buffer_size=200)
    collector.record_steps(n_step)
    for _ in range(600 // num_envs):
        collector.record_steps(1)
        oldest_rows = collector.fetch_rows(slice(2 * num_envs))  # their observations are overwritten first
        assert_rows_match_transitions(oldest_rows, transitions, n_step)

    assert 100 < len(collector.replay) < 180
    assert_rows_match_transitions(collector.fetch_rows(), transitions, n_step)
    for _ in range(20):
        assert_rows_match_transitions(collector.replay.sample(32, collector.policy), transitions, n_step)


def trace_until_interrupt(line_count):
    """Return a trace function that lets `line_count` lines of dqn.py run, and then raises KeyboardInterrupt."""
    line_indices = itertools.count()

    def trace_line(frame, event, _):
        if frame.f_globals is not vars(dqn):
            return None
        if event == "line" and next(line_indices) == line_count:
            raise KeyboardInterrupt
        return trace_line

    return trace_line


def generate_interrupted_states(replay, record_arguments):
    """For each line that record() executes, yield the state of a copy of `replay` that is interrupted there."""
    previous_trace = sys.gettrace()
    for line_count in itertools.count():
        shared_objects = {id(each): each for each in (replay.spaces, replay.config)}
        duplicate, arguments = copy.deepcopy((replay, record_arguments), shared_objects)
        try:
            sys.settrace(trace_until_interrupt(line_count))
            duplicate.record(*arguments)
            return
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous_trace)
        yield duplicate.state_dict()


@pytest.mark.parametrize("n_step, boundary_probability", [(1, 1.0), (2, 0.3)])
def test_interrupted_record_leaves_only_complete_rows(n_step, boundary_probability, make_collector, transitions):
    num_envs, buffer_size = 3, 10
    fields = dict(num_envs=num_envs, n_step=n_step, buffer_size=buffer_size)
    collector = make_collector(env_kwargs={"boundary_probability": boundary_probability}, **fields)
    restored = make_collector(**fields)
    collector.record_steps(12)  # both rings are full, so that every write replaces data
    for _ in range(4):
        arguments = collector.step_envs()
        states = list(generate_interrupted_states(collector.replay, arguments))
        assert len(states) > 50
        for state in states:
            _, restored.replay = make_policy_and_replay(dqn, restored.envs.spaces, **restored.config_fields)
            restored.replay.load_state_dict(state)
            assert len(restored.replay) >= len(collector.replay) - 2 * num_envs
            assert_rows_match_transitions(restored.fetch_rows(), transitions, n_step)
        collector.replay.record(*arguments)


# ---- Sampling ----


def store_rewards(replay, rewards):
    """Store one row per reward, in which every other value is 0."""
    zeros = torch.zeros(len(rewards))
    vectors = zeros[:, None]
    replay.store(vectors, vectors, action=vectors, reward=torch.tensor(rewards), terminated=zeros, discount=zeros)


@pytest.mark.parametrize("insert_count", [8, 19], ids=["exactly_full", "wrapped_around"])
@pytest.mark.parametrize("recency", [1, 3])
def test_age_distribution_follows_recency(recency, insert_count):
    torch.manual_seed(0)
    spaces = make_spaces(dqn, Box(-1, 1, (1,)), Discrete(2))
    policy, replay = make_policy_and_replay(dqn, spaces, num_envs=1, buffer_size=8, recency=recency, norm_reward=False)
    for age in reversed(range(insert_count)):
        store_rewards(replay, [age])  # the reward column holds the age
    ages = replay.sample(40_000, policy)["reward"].long()
    expected_cdf = (np.arange(1, 9) / 8) ** (1 / recency)
    np.testing.assert_allclose(ages.bincount().cumsum(0) / len(ages), expected_cdf, atol=0.01)


@pytest.mark.parametrize("step_count", [1, 3, 20], ids=["one_step", "partly_filled", "wrapped_around"])
def test_recency_applies_to_steps_and_envs_are_sampled_uniformly(step_count):
    """A bias by row would give the last env 50% of the samples of one step, and 29% of those of five."""
    torch.manual_seed(0)
    num_envs = 8
    spaces = make_spaces(dqn, Box(-1, 1, (1,)), Discrete(2))
    fields = dict(num_envs=num_envs, buffer_size=5 * num_envs, recency=3, norm_reward=False)
    policy, replay = make_policy_and_replay(dqn, spaces, **fields)
    for age in reversed(range(step_count)):
        store_rewards(replay, [age * num_envs + env_index for env_index in range(num_envs)])
    ages, env_indices = np.divmod(replay.sample(80_000, policy)["reward"].long().numpy(), num_envs)

    np.testing.assert_allclose(np.bincount(env_indices) / len(ages), [1 / num_envs] * num_envs, atol=0.01)
    stored_step_count = min(step_count, 5)
    expected_cdf = (np.arange(1, stored_step_count + 1) / stored_step_count) ** (1 / 3)
    np.testing.assert_allclose(np.bincount(ages).cumsum() / len(ages), expected_cdf, atol=0.01)


@off_policy_scripts
def test_each_update_gets_its_own_full_batch_and_none_runs_on_an_empty_buffer(script, monkeypatch):
    batches = []

    def record_batch(agent, optimizer, batch, *args):
        batches.append(batch)
        return {}

    monkeypatch.setattr(script, "update_q_network" if script is dqn else "update", record_batch)
    train_short(script, total_timesteps=12, learning_starts=0, n_step=3, updates_per_step=2, batch_size=32)
    assert len(batches) == 3 * 4  # the first 3 of 6 steps complete no row before their updates are due
    assert {len(column) for batch in batches for column in batch.values()} == {32}
    assert len({batch["observation"].numpy().tobytes() for batch in batches}) == len(batches)


# ---- Size ----

FRAME_STACK_BYTES = 4 * 84 * 84


class FrameStack(gym.Env):
    """Atari's observation space, with episodes of 50 steps."""

    observation_space = Box(0, 255, (4, 84, 84), np.uint8)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros((4, 84, 84), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        return np.full((4, 84, 84), self.step_count, np.uint8), 0.0, self.step_count == 50, False, {}


def add_episodes(replay, policy, env, transition_count):
    observation, _ = env.reset()
    for _ in range(transition_count):
        result = env.step(0)
        replay.add(policy, observation, 0, result)
        observation = env.reset()[0] if result[2] else result[0]


@pytest.mark.parametrize("method", ["record", "add"])
def test_full_buffer_holds_each_observation_once_in_memory(method, make_collector):
    capacity = 10_000
    collector = make_collector(env=FrameStack, num_envs=8, n_step=3, buffer_size=capacity)
    tracemalloc.start()  # it counts NumPy's allocations, and the lower bound below fails if it misses the buffer's
    try:
        collector.replay = dqn.ReplayBuffer(collector.envs.spaces, collector.config)
        allocated_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    if method == "record":
        collector.record_steps(10_400 // 8)
    else:
        add_episodes(collector.replay, collector.policy, FrameStack(), 10_400)
    assert len(collector.replay) == capacity
    assert FRAME_STACK_BYTES < allocated_bytes / capacity < 30_500


def get_checkpoint_bytes_per_row(row_count):
    """policy.pt holds the same networks, and the optimizer has no state before its first step."""
    return (Path("run/checkpoint.pt").stat().st_size - Path("run/policy.pt").stat().st_size) / row_count


def test_checkpoint_holds_each_recorded_observation_once():
    train_short(dqn, env=FrameStack, total_timesteps=300, learning_starts=300, n_step=1, eval_episodes=0)
    assert FRAME_STACK_BYTES < get_checkpoint_bytes_per_row(300) < 30_000


def test_checkpoint_holds_each_added_observation_once():
    config = dqn.Config(**make_short_config(dqn, env=FrameStack, eval_episodes=0))
    with dqn.open_run(config) as run:
        replay = dqn.ReplayBuffer(run.envs.spaces, config)
        policy = run.start(dqn.Agent(run.envs.spaces, config), replay=replay)
        add_episodes(replay, policy, FrameStack(), 300)
    assert FRAME_STACK_BYTES < get_checkpoint_bytes_per_row(300) < 30_000
    batch = replay.fetch(torch.arange(300), policy)
    step_counts = (torch.arange(300) % 50).tolist()
    assert batch["observation"][:, 0, 0, 0].tolist() == step_counts
    assert (batch["next_observation"][:, 0, 0, 0] - 1).tolist() == step_counts


@off_policy_scripts
def test_oversized_buffer_is_rejected_before_any_file_is_written(script, tmp_path):
    with pytest.raises(script.UsageError, match=r"only 1,[23]\d\d,\d+ transitions fit --max-buffer-gb.*--buffer-size"):
        train_short(script, buffer_size=1e12, total_timesteps=1e12, **select_env(script, "Pixels"))
    assert list(tmp_path.iterdir()) == []


@off_policy_scripts
def test_images_are_stored_as_uint8_and_capacity_fits_max_buffer_gb(script):
    action_space = gym.make(script.Config.env).action_space
    spaces = make_spaces(script, Box(0, 255, (84, 84, 4), np.uint8), action_space)
    replay = script.ReplayBuffer(spaces, script.Config(total_timesteps=100, max_buffer_gb=0.5))
    assert replay.observations.dtype == torch.uint8
    assert replay.observations.shape[1:] == (4, 84, 84)
    assert replay.observations.nbytes == pytest.approx(0.5e9, rel=0.01)
    assert replay.capacity == pytest.approx(0.5e9 / 30_000, rel=0.01)


# ---- Saving and restoring ----


@off_policy_scripts
@pytest.mark.parametrize("buffer_size", [50, 1000])
def test_resume_restores_contents_and_write_index(script, buffer_size):
    def fetch_saved_rows():
        fields = dict(buffer_size=buffer_size, norm_obs=False, norm_reward=False)
        policy, replay = make_policy_and_replay(script, script.Spaces(gym.make(script.Config.env)), **fields)
        replay.load_state_dict(read_checkpoint()["replay"])
        return replay.fetch(torch.arange(len(replay)), policy)

    train_short(script, buffer_size=buffer_size, n_step=1)
    before = fetch_saved_rows()
    resume_run(script, total_timesteps=70)
    after = fetch_saved_rows()
    written_indices = np.arange(64, 70) % buffer_size
    unchanged_indices = np.setdiff1d(np.arange(min(buffer_size, 64)), written_indices)
    for name, column in after.items():
        assert len(column) == min(buffer_size, 70)
        assert torch.equal(column[unchanged_indices], before[name][unchanged_indices])


def assert_recording_continues(collector, transitions):
    """Rows stay correct and in order while new ones replace all the restored ones."""
    config = collector.config
    collector.record_steps(config.n_step - 1)
    for _ in range(2 * config.buffer_size // config.num_envs):
        previous_states = collector.fetch_rows()["observation"]
        collector.record_steps(1)
        rows = collector.fetch_rows()
        assert len(collector.replay) == min(len(previous_states) + config.num_envs, config.buffer_size)
        kept_states = rows["observation"][: -config.num_envs]
        assert torch.equal(kept_states, previous_states[-len(kept_states) :])
        assert_rows_match_transitions(rows, transitions, config.n_step)


@pytest.mark.parametrize("num_envs", [1, 3, 4])
@pytest.mark.parametrize("buffer_size", [11, 23, 60, 400])
def test_wrapped_buffer_is_restored_with_any_capacity_and_num_envs(buffer_size, num_envs, make_collector, transitions):
    original = make_collector(num_envs=3, n_step=2, buffer_size=23)
    original.record_steps(50)
    restored = make_collector(num_envs=num_envs, n_step=2, buffer_size=buffer_size)
    restored.replay.load_state_dict(original.replay.state_dict())

    assert len(restored.replay) == min(23, buffer_size)
    assert_rows_equal(restored.fetch_rows(), original.fetch_rows(slice(-buffer_size, None)))
    restored.assert_samples_cover_valid_rows()

    restored_again = make_collector(num_envs=3, n_step=2, buffer_size=23)
    restored_again.replay.load_state_dict(restored.replay.state_dict())
    assert_rows_equal(restored_again.fetch_rows(), restored.fetch_rows())
    if buffer_size < 400:
        assert_recording_continues(restored, transitions)


@pytest.mark.parametrize("buffer_size", [12, 20, 45])
@pytest.mark.parametrize("added_count", [0, 7, 20, 53], ids=["empty", "partly_filled", "full", "wrapped_around"])
def test_format_2_state_is_restored_row_for_row(added_count, buffer_size, make_collector, transitions):
    """Format 2 has one ring, here of 20 rows, in which row i is at i % 20 and holds both of its observations."""
    source = make_collector(num_envs=1, n_step=2, buffer_size=20)
    source.record_steps(added_count + 1)
    state = {name: column.roll(added_count, 0) for name, column in source.fetch_rows().items()}
    state |= {"added": added_count, "reward_unit": {"count": 4, "squares": 1600.0, "largest": 30.0}}

    restored = make_collector(num_envs=2, n_step=2, buffer_size=buffer_size)
    restored.replay.load_state_dict(state)

    assert len(restored.replay) == min(added_count, 20, buffer_size)
    assert_rows_equal(restored.fetch_rows(), source.fetch_rows(slice(-buffer_size, None)))
    assert restored.replay.reward_normalizer.scale == 2
    if added_count:
        restored.assert_samples_cover_valid_rows()
    assert_recording_continues(restored, transitions)


# ---- Transitions from the user's own loop ----


@pytest.mark.parametrize(
    "script, env_name, action, stored_action, invalid_action",
    [
        ("sac", "UnevenBounds", [7.5, -0.1, 200], [0.5, -1, 1], [0.5, -1, 1]),
        ("dqn", "OffsetDiscrete", -1, [0], 2),
    ],
    indirect=["script"],
)
def test_add_converts_and_normalizes_env_transitions(script, env_name, action, stored_action, invalid_action):
    env = build_env(**select_env(script, env_name))
    # total_timesteps does not limit the number of added transitions.
    policy, replay = make_policy_and_replay(script, script.Spaces(env), total_timesteps=10)
    for seed in range(200):
        observation, _ = env.reset(seed=seed)
        next_observation, _ = env.reset()
        replay.add(policy, observation, action, (next_observation, 5000.0, True, False, {}))
    batch = replay.fetch(torch.arange(200), policy)
    assert len(replay) == 200
    assert batch["action"].unique(dim=0).tolist() == [stored_action]
    assert batch["reward"].tolist() == [10] * 200
    assert batch["observation"].mean(0).abs().max() < 0.2
    with pytest.raises(ValueError, match="is not in"):
        replay.add(policy, observation, invalid_action, (next_observation, 0.0, True, False, {}))


def test_add_accepts_reward_in_array():
    policy, replay = make_policy_and_replay(sac, sac.Spaces(gym.make("Pendulum-v1")))
    replay.add(policy, np.ones(3), [0], (np.zeros(3), np.array([4.0]), False, False, {}))
    assert replay.columns["reward"][0] == 4


def test_add_rejects_aliased_or_nan_observation():
    policy, replay = make_policy_and_replay(sac, sac.Spaces(gym.make("Pendulum-v1")))
    observation = np.ones(3)
    for next_observation, pattern in (observation, "copy it"), (np.full(3, np.nan), "NaN"):
        with pytest.raises(ValueError, match=pattern):
            replay.add(policy, observation, [0], (next_observation, 0.0, False, False, {}))
    assert len(replay) == 0
