"""A profile of the main process on one row of speed.py, as fractions of wall time. Run it on an idle machine.

python tests/benchmarks/time_shares.py ROW [FLAGS]
"""

import collections
import functools
import importlib
import sys
import time

from speed import train_ours
from workloads import WORKLOADS


class MethodProfiler:
    """Sums the wall time of selected methods. Unlike cProfile, it does not slow down other calls."""

    def __init__(self):
        self.seconds_by_label = collections.Counter()
        self.start_time = time.perf_counter()

    def instrument_method(self, owner_class, method_name, label):
        method = getattr(owner_class, method_name)

        @functools.wraps(method)
        def timed_method(*args, **kwargs):
            start_time = time.perf_counter()
            result = method(*args, **kwargs)
            self.seconds_by_label[label] += time.perf_counter() - start_time
            return result

        setattr(owner_class, method_name, timed_method)

    def reset(self):
        self.seconds_by_label.clear()
        self.start_time = time.perf_counter()

    def compute_fractions(self):
        total_seconds = time.perf_counter() - self.start_time
        return {label: seconds / total_seconds for label, seconds in self.seconds_by_label.items()}


def main(row, *flags):
    workload = WORKLOADS[row]
    script = importlib.import_module(workload.script)
    profiler = MethodProfiler()
    profiler.instrument_method(script.GraphedUpdate, "__call__", "gradient steps")
    profiler.instrument_method(script.Policy, "act", "action selection")
    for method_name in "step_async", "step_wait":
        profiler.instrument_method(script.SubprocVecEnv, method_name, "envs and pipe")
        profiler.instrument_method(script.BatchedVecEnv, method_name, "simulator and adapter")
    if hasattr(script, "ReplayBuffer"):
        profiler.instrument_method(script.ReplayBuffer, "record", "replay insert")
        if not {"--compile", "--cuda-graphs"} & set(flags):  # Dynamo cannot trace the timer
            profiler.instrument_method(script.ReplayBuffer, "sample", "sampling (part of the gradient steps)")
    warm_up_steps = 200 + 3 * workload.period
    final_step = warm_up_steps + 9 * workload.period

    def on_step(step):
        if step <= warm_up_steps:
            profiler.reset()
        elif step >= final_step:
            fractions = profiler.compute_fractions()
            cells = [f"{label} {fraction:.0%}" for label, fraction in fractions.items()]
            print(row, *cells, sep=" | ")
            sys.exit()

    train_ours(row, on_step, " ".join(flags))


if __name__ == "__main__":
    main(*sys.argv[1:])
