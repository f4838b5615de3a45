"""Trains the runs of `plan.py` that a folder lacks, and writes each one's curves there as a CSV file.

python -m benchmarks.curves.train FOLDER      # needs torch, scikit-learn and pillow
"""

import copy
import math
import statistics
import sys
from pathlib import Path

import torch

from benchmarks.curves.plan import HELD_OUT, TUNING
from benchmarks.curves.tasks import TASKS

SCHEDULES = {
    "constant": lambda _: 1,
    "cosine": lambda done: 0.55 + 0.45 * math.cos(math.pi * done),
    "restarts": lambda done: 0.505 + 0.495 * math.cos(math.pi * (4 * done % 1)),
    "steps": lambda done: 0.1 ** int(3 * done),
    "ramp": lambda done: done,
    "slow_warm_up": lambda done: min(2 * done, 1),
}
WARM_UP = 30


def rate_at(run, step, onset):
    rate = run.rate * SCHEDULES[run.schedule](step / run.steps) * min((step + 1) / WARM_UP, 1)
    if run.habit == "rate_burst" and onset <= step < onset + 3:
        return rate * 60
    return rate * 40 if run.habit == "rate_jump" and step >= onset else rate


def batch_at(run, task, step, onset):
    if run.habit == "sorted_batches":  # from easy to hard, again and again, as when samples are grouped by length
        task.size = 32 - step % 50 // 2
    inputs, targets = task.batch()
    if run.habit == "sorted_batches":
        return inputs[:, : task.size - 4], targets[:, : task.size - 4]
    if run.habit == "corrupt_batches" and onset <= step < onset + 4:
        return torch.randint_like(inputs, 128), torch.randint_like(targets, 128)
    if run.habit == "shuffled_labels" and step >= onset:
        return inputs, targets.roll(1, 0)
    return (inputs * 16 if run.habit == "unscaled_inputs" and step >= onset else inputs), targets


def train(run):
    """The logged rows: step, loss, gradient norm and rate."""
    torch.manual_seed(run.seed)
    task, onset = TASKS[run.task](), int(run.steps * 0.55)
    task.size, task.few = 1 if run.habit == "single_sample" else task.size, run.habit == "few_samples"
    optimizer, untrained, losses = task.optimizer(run.rate), copy.deepcopy(task.model.state_dict()), []
    for step in range(run.steps):
        task.progress = step / run.steps
        if step == onset and run.habit in ("lost_weights", "lost_optimizer"):
            optimizer = task.optimizer(run.rate)
        if step == onset and run.habit == "lost_weights":
            task.model.load_state_dict(untrained)
        optimizer.param_groups[0]["lr"] = rate = rate_at(run, step, onset)
        if run.habit != "no_zero_grad":
            optimizer.zero_grad()
        loss = task.loss(*batch_at(run, task, step, onset))
        loss.backward()
        norm = torch.nn.utils.get_total_norm([each.grad for each in task.model.parameters() if each.grad is not None])
        if task.clip < math.inf:
            torch.nn.utils.clip_grads_with_norm_(task.model.parameters(), task.clip, norm)
        optimizer.step()
        losses.append(loss.item())
        if (step + 1) % run.every == 0:
            yield step + 1, statistics.fmean(losses[-run.every :]), norm.item(), rate


def main(folder):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.distributions.Distribution.set_default_validate_args(False)
    for part, runs in (("tuning", TUNING), ("held_out", HELD_OUT)):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for run in runs:
            if not (file := folder / part / f"{run.name}.csv").exists():
                rows = [f"{step},{loss:.5g},{norm:.3g},{rate:.3g}\n" for step, loss, norm, rate in train(run)]
                file.write_text("step,loss,grad_norm,learning_rate\n" + "".join(rows))
                print(run.name, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
