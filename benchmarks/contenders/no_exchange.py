"""The limit: two pinned processes that each train a model of their own on half of every batch."""

import time
from functools import partial

import numpy as np

from benchmarks import bare_steps, workload
from benchmarks.bare_steps import ROWS, seconds_per_step
from benchmarks.trial import WORKERS, Job, Outcome

TRIAL_STEPS = 100


def measure(job: Job) -> Outcome:
    outcomes = bare_steps.on_own_cores(partial(worker, job), WORKERS)
    return min(outcomes, key=lambda outcome: outcome.rows_per_s)


def worker(job: Job, index: int) -> Outcome:
    import keras

    images, labels = workload.read_mnist(job.data)
    own = np.arange(index, len(labels), WORKERS)
    model = workload.build_model(keras, network=job.network)

    def block(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {"image": images[rows], "label": labels[rows]}

    step, trial = bare_steps.training_step(model), block(own[: TRIAL_STEPS * ROWS])
    step(block(own[:1]), None)  # builds the optimizer and the metrics
    loops = bare_steps.loops(step, trial)
    note = min(loops, key=lambda n: min(seconds_per_step(loops[n], trial) for _ in range(3)))
    clock = []
    for _ in range(job.epochs):
        seconds_per_step(loops[note], block(np.random.permutation(own)))
        clock.append(time.time())
    return Outcome(clock, len(labels), workload.accuracy(model, job.data), note)
