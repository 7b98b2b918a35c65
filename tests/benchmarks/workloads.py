"""The rows of the speed tables: flags for our scripts, and peer arguments that do the same work."""

from typing import NamedTuple


class Workload(NamedTuple):
    env: str
    num_envs: int
    period: int  # a turn's step count is a multiple of this, so that it holds whole updates
    script: str
    flags: str
    peer_algorithm: str | None = None
    peer_kwargs: dict | None = None
    is_batched: bool = False  # env is a torch simulator that takes `device`, and the peer is rsl_rl, not SB3


REPLAY = "--learning-starts 200 --no-norm-obs --no-norm-reward --n-step 1 --no-anneal-lr --recency 1"
CONTINUOUS = f"{REPLAY} --hidden 256 256 --batch-size 256 --updates-per-step 1 --learning-rate 3e-4 --tau 0.005"
CONTINUOUS += " --no-layer-norm --policy-frequency 1"
TD3 = f"{CONTINUOUS} --tanh-coef 0 --td3 --policy-frequency 2"
DQN = f"{REPLAY} --hidden 128 128 --batch-size 128 --updates-per-step 0.25 --no-double --no-dueling"
DQN += " --exploration-fraction 1e-4 --huber --no-layer-norm"
PPO = "--num-steps 256 --update-epochs 10 --num-minibatches 8 --hidden 64 64"
IMAGE_PPO = "--num-steps 64 --update-epochs 4 --num-minibatches 4 --hidden 64 64"
LARGE_IMAGE_PPO = f"{IMAGE_PPO} --num-steps 8 --num-minibatches 1 --update-epochs 2"
SLOW_PPO = f"{PPO} --num-steps 64 --num-minibatches 1"
A2C = "--num-steps 5 --hidden 64 64 --learning-rate 7e-4 --weight-decay 0 --ent-coef 0"
A2C += " --no-norm-obs --no-norm-reward --no-norm-adv"
BATCHED_PPO = "--num-steps 24 --update-epochs 5 --num-minibatches 4 --hidden 64 64 --norm-obs --no-norm-reward"
BATCHED_PPO += " --learning-rate 1e-3 --no-anneal-lr --total-timesteps 1e10"
IMAGE_REPLAY = "--batch-size 32 --buffer-size 5000"

CNN = {"features_extractor_kwargs": {"features_dim": 256}}
PEER_CONTINUOUS = dict(batch_size=256, learning_starts=200, learning_rate=3e-4, policy_kwargs={"net_arch": [256, 256]})
PEER_DQN = dict(batch_size=128, train_freq=4, learning_starts=200, exploration_fraction=1e-4)
PEER_DQN |= dict(policy_kwargs={"net_arch": [128, 128]})
PEER_PPO = dict(n_steps=256, n_epochs=10, batch_size=256, policy_kwargs={"net_arch": [64, 64]})
PEER_DICT_PPO = PEER_PPO | dict(policy="MultiInputPolicy")
PEER_SLOW_PPO = PEER_PPO | dict(n_steps=64, subprocesses=True)
PEER_IMAGE_PPO = dict(n_steps=64, n_epochs=4, batch_size=128, policy="CnnPolicy")
PEER_IMAGE_PPO |= dict(policy_kwargs={"net_arch": [64, 64], **CNN})
PEER_LARGE_IMAGE_PPO = PEER_IMAGE_PPO | dict(n_steps=8, n_epochs=2, batch_size=64)
PEER_IMAGE_REPLAY = dict(policy="CnnPolicy", batch_size=32, buffer_size=5000)
PEER_IMAGE_DQN = PEER_DQN | PEER_IMAGE_REPLAY | dict(policy_kwargs={"net_arch": [128, 128], **CNN})
PEER_IMAGE_SAC = PEER_CONTINUOUS | PEER_IMAGE_REPLAY
PEER_IMAGE_SAC |= dict(policy_kwargs={"net_arch": [256, 256], "share_features_extractor": True, **CNN})

# The coefficients are ppo.py's defaults. ppo.py does not clip the value loss.
RSL_RL_MLP = dict(class_name="MLPModel", hidden_dims=[64, 64], activation="tanh", obs_normalization=True)
RSL_RL_ALGORITHM = dict(class_name="PPO", num_learning_epochs=5, num_mini_batches=4)
RSL_RL_ALGORITHM |= dict(learning_rate=1e-3, schedule="fixed", lam=0.97, max_grad_norm=0.5)
RSL_RL_ALGORITHM |= dict(value_loss_coef=0.5, entropy_coef=0.0, use_clipped_value_loss=False)
RSL_RL_PPO = dict(
    num_steps_per_env=24,
    obs_groups={"actor": ["policy"], "critic": ["policy"]},
    actor=RSL_RL_MLP | {"distribution_cfg": dict(class_name="GaussianDistribution", init_std=0.5, std_type="log")},
    critic=RSL_RL_MLP,
    algorithm=RSL_RL_ALGORITHM,
)

WORKLOADS = {
    "ppo": Workload("Pendulum-v1", 8, 2048, "ppo", PPO, "PPO", PEER_PPO),
    "a2c": Workload("CartPole-v1", 8, 2000, "a2c_multiprocess", A2C, "A2C", dict(n_steps=5)),
    "dqn": Workload("CartPole-v1", 1, 400, "dqn", DQN, "DQN", PEER_DQN),
    "dqn-8": Workload("CartPole-v1", 8, 800, "dqn", DQN, "DQN", PEER_DQN | dict(train_freq=1, gradient_steps=2)),
    "sac": Workload("Pendulum-v1", 1, 50, "sac", CONTINUOUS, "SAC", PEER_CONTINUOUS),
    "ddpg": Workload("Pendulum-v1", 1, 50, "ddpg", f"{CONTINUOUS} --tanh-coef 0", "DDPG", PEER_CONTINUOUS),
    "td3": Workload("Pendulum-v1", 1, 50, "ddpg", TD3, "TD3", PEER_CONTINUOUS),
    "wide": Workload("Humanoid-v5", 1, 40, "sac", f"{CONTINUOUS} --norm-obs", "SAC", PEER_CONTINUOUS),
    "one-hot": Workload("Taxi-v4", 1, 400, "dqn", f"{DQN} --norm-obs", "DQN", PEER_DQN),
    "dict": Workload("common:DictObservation-v0", 8, 2048, "ppo", PPO, "PPO", PEER_DICT_PPO),
    "large-dict": Workload("common:LargeDictObservation-v0", 8, 2048, "ppo", PPO, "PPO", PEER_DICT_PPO),
    "slow": Workload("common:SlowStep-v0", 4, 256, "ppo", SLOW_PPO, "PPO", PEER_SLOW_PPO),
    "images": Workload("common:ImageDiscrete-v0", 8, 512, "ppo", IMAGE_PPO, "PPO", PEER_IMAGE_PPO),
    "large-images": Workload("common:LargeImage-v0", 8, 64, "ppo", LARGE_IMAGE_PPO, "PPO", PEER_LARGE_IMAGE_PPO),
    "dqn-images": Workload("common:ImageDiscrete-v0", 1, 80, "dqn", f"{DQN} {IMAGE_REPLAY}", "DQN", PEER_IMAGE_DQN),
    "sac-images": Workload(
        "common:ImageContinuous-v0", 1, 10, "sac", f"{CONTINUOUS} {IMAGE_REPLAY}", "SAC", PEER_IMAGE_SAC
    ),
    "batched": Workload(
        "vector_envs:TorchTracking", 4096, 24 * 4096, "ppo", BATCHED_PPO, "PPO", RSL_RL_PPO, is_batched=True
    ),
    "sac-defaults": Workload("Pendulum-v1", 4, 200, "sac", ""),
    "ddpg-defaults": Workload("Pendulum-v1", 4, 200, "ddpg", ""),
}
