"""Each variant trains correctly on a batched simulator with privileged observations, or rejects it."""

import importlib
from functools import partial

import gymnasium as gym
import pixels
import primal_dual_ddpg
import pytest
import recurrent_ppo
import rnd_ppo
import torch
from support import make_short_config, read_checkpoint, read_metrics
from variant_envs import CONTINUOUS_ACTIONS, DISCRETE_ACTIONS, IS_FINAL, MIXED_ACTIONS, STEP_COUNT, make_simulator
from variant_runs import VARIANTS

import ddpg
import dqn
import ppo
import sac

ACTION_SPACES = {ppo: MIXED_ACTIONS, dqn: DISCRETE_ACTIONS, ddpg: CONTINUOUS_ACTIONS, sac: CONTINUOUS_ACTIONS}
REJECTING_VARIANTS = {
    "demonstrations_sac": "needs an ordinary env",
    "her_sac": "needs an ordinary env",
    "masked_ppo": "wraps ordinary envs",
}
DICT_VARIANTS = sorted(VARIANTS.keys() - REJECTING_VARIANTS.keys() - {"bfloat16_ppo"})


def train_on_simulator(name, config_class=None, **overrides):
    script, _ = VARIANTS[name]
    variant = importlib.import_module(name)
    fields = dict(env=partial(make_simulator, action_space=ACTION_SPACES[script]), actor_keys=("policy",))
    fields |= dict(num_envs=3, total_timesteps=120, eval_interval=30, norm_obs=False)
    config = (config_class or variant.Config)(**make_short_config(script, **fields | overrides))
    return getattr(variant, "train", script.train)(config)


def assert_trains_with_evaluations(name, device):
    train_on_simulator(name, device=device, norm_obs=True)

    script, _ = VARIANTS[name]
    policy = script.load("run/best", kind=importlib.import_module(name).Config)
    assert policy({"policy": [0, 1, 0.5]}) in ACTION_SPACES[script]
    assert sum(row["eval_return"] is not None for row in read_metrics()) > 1


@pytest.mark.parametrize("name", DICT_VARIANTS)
def test_trains_with_evaluations_and_the_policy_needs_only_the_actor_keys(name):
    assert_trains_with_evaluations(name, "cpu")


@pytest.mark.parametrize("name", DICT_VARIANTS)
def test_trains_with_evaluations_on_an_accelerator(name, device):
    assert_trains_with_evaluations(name, device)


@pytest.mark.parametrize("name", REJECTING_VARIANTS)
def test_rejects_a_simulator(name):
    script, _ = VARIANTS[name]

    with pytest.raises(script.UsageError, match=REJECTING_VARIANTS[name]):
        train_on_simulator(name, actor_keys=() if name == "masked_ppo" else ("policy",))


def test_bfloat16_ppo_trains_on_a_simulator_of_images():
    def make_image_simulator(num_envs):
        return gym.vector.SyncVectorEnv([pixels.drift] * num_envs)

    train_on_simulator("bfloat16_ppo", env=make_image_simulator, actor_keys=(), total_timesteps=24, update_epochs=1)

    assert read_metrics()[-1]["episode_length"] == 4


@pytest.mark.parametrize("name", ["ae_ddpg", "primal_dual_ddpg", "prioritized_dqn"])
def test_sampled_rows_are_consecutive_steps_of_one_episode(name):
    script, _ = VARIANTS[name]
    config_class = importlib.import_module(name).Config
    batches = []

    def record_batch(agent, optimizer, batch, *arguments):
        batches.append(batch)
        return (config_class.update_fn or script.update)(agent, optimizer, batch, *arguments)

    class RecordingConfig(config_class):
        update_fn = staticmethod(record_batch)

    train_on_simulator(name, RecordingConfig, batch_size=64, n_step=1, norm_reward=False)

    rows = {column: torch.cat([batch[column] for batch in batches]) for column in batches[0]}
    assert not rows["observation"][:, IS_FINAL].any()
    assert (rows["next_observation"][:, STEP_COUNT] == rows["observation"][:, STEP_COUNT] + 1).all()
    assert (rows["reward"] == -1).all()
    if config_class is primal_dual_ddpg.Config:
        assert (rows["cost"] == rows["next_observation"][:, STEP_COUNT]).all()


def test_ae_ddpg_keeps_only_whole_episodes():
    train_on_simulator("ae_ddpg", total_timesteps=300, eval_interval=21)

    best = read_checkpoint()["best"]
    step_counts = best["observations"][best["observation_index"], STEP_COUNT]
    assert best["record"] == -3
    assert len(step_counts) > 3
    assert step_counts.tolist() == [0, 1, 2] * (len(step_counts) // 3)


def test_rnd_predictor_is_not_trained_on_reset_steps(monkeypatch):
    step_counts = []
    update_predictor = rnd_ppo.update_predictor

    def record_observations(rnd, optimizer, next_observation, count):
        step_counts.extend(next_observation[:, STEP_COUNT].tolist())
        return update_predictor(rnd, optimizer, next_observation, count)

    monkeypatch.setattr(rnd_ppo, "update_predictor", record_observations)

    train_on_simulator("rnd_ppo")

    assert set(step_counts) == {1, 2, 3, 4, 5}  # the next observation of a reset step has 0


def test_recurrent_ppo_has_no_gradient_at_reset_steps():
    reset_step_counts = []

    def check_gradient(agent, optimizer, batch, *arguments):
        observation = batch["observation"].clone().requires_grad_()
        outputs = agent(batch | {"observation": observation}, batch["action"].flatten(0, 1))
        [gradient] = torch.autograd.grad(torch.stack(outputs).sum(), observation)
        is_reset_step = batch["observation"][..., IS_FINAL] == 1
        assert gradient.any(-1).equal(~is_reset_step)
        reset_step_counts.append(is_reset_step.sum().item())
        return recurrent_ppo.update(agent, optimizer, batch, *arguments)

    class CheckingConfig(recurrent_ppo.Config):
        update_fn = staticmethod(check_gradient)

    train_on_simulator("recurrent_ppo", CheckingConfig)

    assert all(reset_step_counts)


def test_recurrent_ppo_unrolls_from_a_zero_state_after_an_evaluation():
    has_initial_state = []
    is_mid_episode = []

    def record_initial_state(agent, optimizer, batch, *arguments):
        has_initial_state.append(batch["initial_state"].any(1).tolist())
        first_observation = batch["observation"][0]
        is_mid_episode.append(((first_observation[:, STEP_COUNT] > 0) & (first_observation[:, IS_FINAL] == 0)).tolist())
        return recurrent_ppo.update(agent, optimizer, batch, *arguments)

    class RecordingConfig(recurrent_ppo.Config):
        update_fn = staticmethod(record_initial_state)

    train_on_simulator("recurrent_ppo", RecordingConfig, eval_interval=48)

    assert has_initial_state == is_mid_episode
    assert [any(flags) for flags in has_initial_state] == [False, True, False, True, False]
