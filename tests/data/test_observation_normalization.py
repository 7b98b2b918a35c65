"""Observation normalization is monotone, robust to outliers, and restored exactly on resume."""

import copy

import numpy as np
import pytest
import torch
from fault_envs import ConstantFeature, RareSignal
from reported_envs import RangeFinder
from support import read_json, resume_run, train_and_evaluate, train_short

import ppo

# Test data uses seed 1. With seed 0 it would be correlated with the reservoir's sampling.
SAMPLE_COUNT = 20_000
# Each maps an RNG to SAMPLE_COUNT values of one feature.
FEATURE_DISTRIBUTIONS = {
    "gaussian": lambda rng: rng.normal(size=SAMPLE_COUNT),
    "constant": lambda rng: np.full(SAMPLE_COUNT, 12.0),
    "zero": lambda rng: np.zeros(SAMPLE_COUNT),
    "one_hot": lambda rng: 1.0 * (rng.random(SAMPLE_COUNT) < 0.25),
    "sparse": lambda rng: rng.integers(1, 4, SAMPLE_COUNT) * (rng.random(SAMPLE_COUNT) < 0.05),
    "sparse_with_noise": lambda rng: (rng.random(SAMPLE_COUNT) < 0.05) + rng.normal(0, 1e-3, SAMPLE_COUNT),
    "outliers": lambda rng: np.where(rng.random(SAMPLE_COUNT) < 0.01, 9999, rng.random(SAMPLE_COUNT)),
    "heavy_tail": lambda rng: rng.standard_cauchy(SAMPLE_COUNT),
}


def fit_normalizer(observations):
    """Return a normalizer of the observations' dtype that has been updated with them in 100 batches."""
    observations = torch.from_numpy(observations)
    normalizer = ppo.ObservationNormalizer(observations.shape[1:], enabled=True, dtype=observations.dtype)
    for batch in observations.tensor_split(100):
        normalizer.update(batch)
    return normalizer


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distribution", FEATURE_DISTRIBUTIONS)
def test_transform_is_strictly_increasing_and_compressive(distribution, dtype):
    values = FEATURE_DISTRIBUTIONS[distribution](np.random.default_rng(1))
    normalizer = fit_normalizer(values.astype(dtype)[:, None])
    magnitudes = np.logspace(-2, 3, 100)
    inputs = np.concatenate([-magnitudes[::-1], [0], magnitudes]).astype(dtype)
    outputs = normalizer(inputs[:, None])[:, 0].numpy()
    assert (np.diff(outputs) > 0).all()
    assert normalizer(np.array([[-1e12], [1e12]], dtype)).abs().max() < 100


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_extremes_give_finite_outputs(dtype):
    normalizer = fit_normalizer(np.random.default_rng(1).normal(0, 1e-3, (1000, 1)).astype(dtype))
    limits = np.finfo(np.float32)
    assert normalizer(np.float32([[limits.min], [limits.max]])).isfinite().all()


def test_statistics_cover_whole_history_of_drifting_features():
    """Statistics of only the first or last observations would give a mean near +-1."""
    drift = np.linspace(0, 3, 50_000)[:, None]
    observations = 1e6 + 1e-3 * np.random.default_rng(1).normal(drift, 1, (50_000, 3))
    normalized = fit_normalizer(observations)(observations).numpy()
    assert normalized.mean(0) == pytest.approx(0, abs=0.15)
    assert normalized.std(0) == pytest.approx(1, abs=0.1)


def get_uniformity_error(values, size):
    """The Kolmogorov-Smirnov statistic of integers against the uniform distribution on range(size)."""
    empirical_cdf = np.bincount(values, minlength=size).cumsum() / len(values)
    return np.abs(empirical_cdf - np.arange(1, size + 1) / size).max()


@pytest.mark.parametrize(
    "rows_per_update, update_count",
    [(1, 20_000), (7, 5000), (3000, 2), (4096, 2), (4096, 50), (10_000, 1), (10_000, 8)],
)
def test_reservoir_is_a_uniform_sample_of_all_rows(rows_per_update, update_count):
    row_count = rows_per_update * update_count
    normalizer = ppo.ObservationNormalizer((1,), enabled=True)
    for rows in torch.arange(row_count).float().view(update_count, rows_per_update, 1):
        normalizer.update(rows)

    row_indices = normalizer.state_dict()["reservoir"].flatten().long().numpy()
    assert len(set(row_indices)) == len(row_indices) == 4096
    tolerance = 1.95 / 4096**0.5  # the critical value at p = 0.001
    assert get_uniformity_error(row_indices, row_count) < tolerance
    assert get_uniformity_error(row_indices % rows_per_update, rows_per_update) < tolerance  # over the envs


@pytest.mark.parametrize("offset, scale", [(1e9, 0.01), (-5, 1e6), (0, 1e-9)])
def test_output_is_invariant_to_offset_and_scale(offset, scale):
    observations = np.random.default_rng(1).normal(size=(5000, 2))
    transformed = offset + scale * observations
    expected = fit_normalizer(observations)(observations)
    np.testing.assert_allclose(fit_normalizer(transformed)(transformed), expected, atol=1e-3)


@pytest.mark.parametrize("outlier", [9999, -1e30])
@pytest.mark.parametrize(
    "outlier_index",
    [slice(1), slice(0, None, 100), slice(0, None, 15), slice(5000, 6000)],
    ids=["first", "1_percent", "7_percent", "burst"],
)
def test_outliers_do_not_collapse_range_of_inliers(outlier, outlier_index):
    """Plain standardization would map [0, 1] to a range of 0.015 or less."""
    observations = np.random.default_rng(1).random((SAMPLE_COUNT, 1))
    observations[outlier_index] = outlier
    low, high = fit_normalizer(observations)(np.array([[0.0], [1.0]]))
    assert 0.2 < high - low < 3.6


@pytest.mark.parametrize("noise_std", [0, 1e-6, 1e-3, 1e-2])
def test_rare_readings_stay_evenly_spaced(noise_std):
    rng = np.random.default_rng(1)
    observations = FEATURE_DISTRIBUTIONS["sparse"](rng) + rng.normal(0, noise_std, SAMPLE_COUNT)
    outputs = fit_normalizer(observations[:, None])(np.array([[0.0], [1.0], [2.0], [3.0]]))
    gaps = np.diff(outputs[:, 0])
    assert gaps.min() > 0.4
    assert gaps[2] > 0.85 * gaps[1]


def test_rare_binary_feature_is_bounded():
    """Plain standardization would map the value 1 to about 22."""
    observations = 1.0 * (np.random.default_rng(1).random((SAMPLE_COUNT, 1)) < 0.002)
    assert 1 < fit_normalizer(observations)(observations).max() <= 10


@pytest.mark.parametrize("class_count", [2, 4, 16, 500])
def test_one_hot_features_have_moderate_scale(class_count):
    labels = np.random.default_rng(1).integers(class_count, size=5000)
    identity = np.eye(class_count)
    normalizer = fit_normalizer(identity[labels])
    contrast = normalizer(np.ones(class_count)) - normalizer(np.zeros(class_count))
    assert ((contrast > 1) & (contrast < 3)).all()


@pytest.mark.parametrize("baseline, scale", [(0, 1), (7, 1000), (-1, 0.001)])
def test_sparse_features_do_not_dominate_dense_feature(baseline, scale):
    """50 contact forces, each active in 3% of steps. Standardized, their total variance would be 50."""
    rng = np.random.default_rng(1)
    forces = rng.uniform(-1, 1, (SAMPLE_COUNT, 50)) * (rng.random((SAMPLE_COUNT, 50)) < 0.03)
    observations = np.column_stack([rng.normal(size=SAMPLE_COUNT), baseline + scale * forces])
    normalized = fit_normalizer(observations)(observations).numpy()
    dense, sparse = normalized[:, 0], normalized[:, 1:]
    assert sparse.var(0).sum() < 0.2 * dense.var()
    assert np.ptp(sparse, axis=0).min() > 0.85


@pytest.mark.parametrize("constant", [0, 12, -1e6])
def test_small_change_in_constant_feature_gives_small_output(constant):
    normalizer = fit_normalizer(np.full((1000, 1), float(constant)))
    assert normalizer(np.array([[constant + 0.001]])).item() == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("count", [300, SAMPLE_COUNT], ids=["partial_reservoir", "full_reservoir"])
def test_loaded_normalizer_continues_identically(count):
    rng = np.random.default_rng(1)
    observations = rng.exponential([1, 100], (2 * count, 2))
    original = fit_normalizer(observations[:count])
    loaded = ppo.ObservationNormalizer((2,), enabled=True, dtype=torch.float64)
    loaded.load_state_dict(copy.deepcopy(original.state_dict()))
    before_update = original(observations)
    np.testing.assert_array_equal(loaded(observations), before_update)

    for normalizer in original, loaded:
        normalizer.update(2 * observations[count:])
    np.testing.assert_array_equal(loaded(observations), original(observations))
    assert not np.array_equal(loaded(observations), before_update)


@pytest.mark.harness
def test_resume_restores_normalizer_exactly(script):
    original = train_short(script).normalizer
    restored = resume_run(script).normalizer  # no steps remain, so nothing updates it
    observations = np.random.default_rng(1).normal(size=(SAMPLE_COUNT, *original.mean.shape))
    np.testing.assert_array_equal(restored(observations), original(observations))

    for normalizer in original, restored:
        normalizer.update(observations)
    np.testing.assert_array_equal(restored(observations), original(observations))


class FrequentlyMissingReading(RangeFinder):
    """7% of readings are the sentinel value. Optimal: 0.95."""

    def get_observation(self):
        is_missing = self.np_random.random() < 0.07
        return np.float32([self.sentinel_value if is_missing else (self.label + 0.5) / 4])


def test_sensor_with_frequent_outliers_is_learned():
    assert train_and_evaluate(ppo, env=FrequentlyMissingReading, total_timesteps=20_000, eval_episodes=400) > 0.9


@pytest.mark.parametrize("script, total_timesteps", [("ppo", 20_000), ("dqn", 4000)], indirect=["script"])
def test_sensor_with_outliers_is_learned(script, total_timesteps):
    assert train_and_evaluate(script, env=RangeFinder, total_timesteps=total_timesteps, eval_episodes=100) > 0.95


def test_policy_is_robust_to_small_change_in_constant_feature():
    mean_return = train_and_evaluate(
        ppo, env=ConstantFeature, total_timesteps=10_000, eval_env_kwargs={"voltage": 12.001}
    )
    assert mean_return == 10


def test_rare_signal_with_noise_is_learned():
    assert train_and_evaluate(ppo, env=RareSignal, total_timesteps=40_000, eval_episodes=100) > 4


def test_rare_signal_that_starts_after_resume_is_learned():
    """The feature is constant until the resume, at step 4096, and sparse from step 8192 on.

    An uninterrupted run with the same onset reaches 2.9. Random: 1.67.
    """
    config = ppo.Config(
        env=RareSignal,
        env_kwargs={"noise_std": 0, "onset_step": 256},
        total_timesteps=48_000,
        num_workers=0,
        run_dir="run",
    )
    ppo.train(config, on_report=lambda row, policy: row["step"] >= 4096)
    assert read_json("eval.json")["step"] == 4096
    resume_run(ppo, env=RareSignal)
    assert read_json("eval.json")["mean_return"] > 2.5
