"""docs/examples/her_sac.py."""

import her_sac
import numpy as np
import torch
from support import make_short_config, read_checkpoint

import sac


def test_relabels_with_future_goals_and_their_rewards():
    torch.manual_seed(0)
    replay = her_sac.HindsightReplayBuffer(sac.Spaces(her_sac.Reach()), her_sac.Config(goals=50))
    # Observation t has achieved_goal = (t, 0, 0) and desired_goal = (9, 9, 9). Action t is t.
    observations = torch.tensor([[t, 0, 0, 9, 9, 9] for t in range(5)], dtype=torch.float32)
    episode = dict(observation=observations[:-1], action=torch.arange(4), next_observation=observations[1:])

    rows = replay.relabel_episode(episode)

    step_goal_pairs = set()
    columns = [rows[name].tolist() for name in ("observation", "action", "reward", "next_observation")]
    for observation, t, reward, next_observation in zip(*columns):
        goal = observation[3]
        step_goal_pairs.add((t, goal))
        assert observation == [t, 0, 0, goal, 0, 0]
        assert next_observation == [t + 1, 0, 0, goal, 0, 0]
        assert reward == (0 if goal == t + 1 else -1)

    assert step_goal_pairs == {(t, goal) for t in range(4) for goal in range(t + 1, 5)}
    assert [observation[3] for observation in observations] == [9] * 5  # the originals are unchanged


def test_stores_relabeled_copies_of_finished_episodes_only():
    sac.train(her_sac.Config(**make_short_config(sac, num_envs=1, total_timesteps=40), goals=3))

    assert read_checkpoint()["replay"]["added"] == 40 + 3 * 30


class TerminatingReach(her_sac.Reach):
    """Each episode has a random length, and reaching a relabeled goal terminates it."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) <= 0.1)

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.step_count = int(self.np_random.integers(23, 30))
        return result


def test_relabeled_rows_are_transitions_of_their_own_episode():
    fields = make_short_config(sac, env=TerminatingReach, num_envs=3, total_timesteps=90, eval_episodes=0)
    sac.train(her_sac.Config(**fields, goals=2))

    replay = read_checkpoint()["replay"]
    position, goal = replay["observations"][replay["observation_index"]].chunk(2, 1)
    next_position, next_goal = replay["observations"][replay["next_observation_index"]].chunk(2, 1)
    torch.testing.assert_close(next_position, (position + 0.15 * replay["action"]).clamp(-1, 1))
    assert goal.equal(next_goal)
    assert replay["reward"].equal(-((next_position - goal).norm(dim=1) > 0.1).float())
    assert replay["terminated"].any()
    assert not replay["reward"][replay["terminated"] == 1].any()
    assert 90 + 2 * (90 - 3 * 6) <= replay["added"] <= 90 + 2 * 90  # each env has at most 6 unfinished steps
