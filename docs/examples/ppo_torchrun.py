"""Data-parallel PPO on several processes or machines, with ppo.py's flags and run directory.

    torchrun --nproc-per-node 2 docs/examples/ppo_torchrun.py --env CartPole-v1

Each rank collects rollouts from its own envs, and samples its own minibatches. DistributedDataParallel
averages the gradients, so all ranks take the same optimizer step. --num-envs is per rank, and
--total-timesteps is summed over all ranks.
"""

import copy
import dataclasses
import itertools
import statistics

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import ppo
from a2c_multiprocess import concatenate_ranks, gather_ranks, get_world_size, join_process_group


@dataclasses.dataclass(kw_only=True)
class Config(ppo.Config):
    # Several ranks make fewer updates from larger batches. Those tolerate the variance of a higher
    # lambda, and leave fewer updates in which to correct the critic's bias.
    gae_lambda: ppo.Fraction = 0.98  # GAE: 0 gives the one-step TD error, 1 the Monte Carlo advantage


class DistributedRun(ppo.Run):
    """a2c_multiprocess.DistributedRun for PPO: ranks start from rank 0's state, and stop together."""

    def get_env_indices(self) -> range:
        start = dist.get_rank() * (self.config.num_envs + 1)  # one index per rank is for evaluation
        return range(start, start + self.config.num_envs)

    def start(self, agent: ppo.Agent, **components: ppo.Stateful) -> ppo.Policy:
        policy = super().start(agent, **components)
        if dist.get_rank() > 0:
            self.on_report = None
        components |= self.checkpointer.networks
        states = {name: ppo.to_serializable(component.state_dict()) for name, component in components.items()}
        self.step, self.config.eval_interval, states = gather_ranks((self.step, self.config.eval_interval, states))[0]
        for name, component in components.items():
            component.load_state_dict(ppo.from_serializable(states[name]))
        return policy

    def advance(self, step_count: int, metrics: ppo.Metrics) -> None:
        super().advance(step_count * get_world_size(), metrics)

    def can_evaluate(self) -> bool:
        return gather_ranks(super().can_evaluate())[0]

    def report(self, metrics: ppo.Metrics, is_eval_due: bool) -> bool:
        self.envs.episodes = list(itertools.chain(*gather_ranks(self.envs.episodes)))
        should_stop = super().report(metrics, is_eval_due and dist.get_rank() == 0)
        return any(gather_ranks(should_stop))


def build_batch(rollout: ppo.Rollout, agent: ppo.Agent, policy: ppo.Policy, config: ppo.Config) -> ppo.Batch:
    """ppo.judge_rollout, but the observation normalizer is updated with every rank's rollout."""
    local_policy = copy.copy(policy)
    local_policy.normalizer = copy.deepcopy(policy.normalizer)  # judge_rollout updates this copy
    batch = ppo.judge_rollout(rollout, agent, local_policy, config)
    if policy.normalizer.enabled:
        policy.normalizer.update(concatenate_ranks(rollout["observation"]))
    return batch


def update(
    model: nn.Module, optimizer: Optimizer, batch: ppo.Batch, ent_coef: float, config: ppo.Config, step_fn: ppo.UpdateFn
) -> ppo.Metrics:
    """ppo.update, with early stopping on the mean KL of all ranks. Stopping alone would deadlock the others."""
    epoch_config = dataclasses.replace(config, update_epochs=1, target_kl=None)
    for _ in range(config.update_epochs):
        metrics = ppo.update(model, optimizer, batch, ent_coef, epoch_config, step_fn)  # type: ignore[arg-type]
        if config.target_kl:
            mean_kl = statistics.fmean(gather_ranks(metrics["approx_kl"].item()))
            if mean_kl > config.target_kl:
                break
    return metrics


def train(config: ppo.Config, on_report: ppo.OnReport | None = None) -> ppo.Policy:
    """ppo.train, with gradients and normalization statistics shared between the ranks."""
    ppo.validate_config(config)  # first, because ppo.main does not catch a2c_multiprocess.UsageError
    if config.batch_fn or config.update_fn:
        raise ppo.UsageError("ppo_torchrun.py does not support batch_fn or update_fn: edit build_batch or update")
    device = ppo.pick_device(config.device, config.cuda)
    with (
        join_process_group(config, device, DistributedRun) as config,
        ppo.open_run(config, device=device, on_report=on_report) as run,
    ):
        agent = (config.agent_class or ppo.Agent)(run.envs.spaces, config).to(device).eval()
        optimizer = torch.optim.Adam(agent.parameters(), config.learning_rate, eps=1e-5, fused=True)
        reward_normalizer = ppo.RewardNormalizer(config)
        policy = run.start(
            agent, optimizer=optimizer, scale_reward=reward_normalizer, scale_advantage=agent.advantage_normalizer
        )
        model = nn.parallel.DistributedDataParallel(agent) if get_world_size() > 1 else agent
        step_fn = ppo.GraphedUpdate(ppo.update_minibatch, config, device)

        while run.step < config.total_timesteps:
            if config.anneal_lr:
                ppo.update_learning_rate(optimizer, run.progress_remaining)
            ent_coef = config.ent_coef * (run.progress_remaining if config.anneal_ent else 1)
            rollout = ppo.collect_rollout(policy, run.envs, config.num_steps)
            rollout["reward"] = reward_normalizer(rollout, concatenate_ranks)
            batch = build_batch(rollout, agent, policy, config)
            metrics = update(model, optimizer, batch, ent_coef, config, step_fn)
            run.advance(config.num_steps * config.num_envs, metrics)
    return policy


if __name__ == "__main__":
    ppo.main(kind=Config, trainer=train)
