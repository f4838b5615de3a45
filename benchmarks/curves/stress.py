"""`python -m benchmarks.curves.stress` tries the rules on made-up noise, and on real curves that it thins or spoils.

The rules were tuned on these too. They are called directly, since there are thousands of curves.
"""

import tempfile
from collections import Counter
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.curves.scoring import BLANK, ROWS, SLOW_ROWS, Alarm, curves, parts
from dumpwatch.incidents.detectors.curves import drift, spikes, zeros

POINTS = 200_000
CONTESTED = ("dqn", "gan", "grpo", "reinforce", "ppo", "deepspeed-ppo")


def judge(steps, losses, norms, rates):
    steps, losses, norms, rates = (line[np.isfinite(losses)].tolist() for line in (steps, losses, norms, rates))
    leaps = spikes.Spikes().advance(steps, losses, rates, spikes.Limits())
    drifts = drift.Drift().advance(steps, losses, norms, rates, drift.Limits(1.1, 6))
    collapses = zeros.Zeros().advance(steps, losses, norms, 5)
    return [
        *(Alarm(each.onset, not each.is_harmless) for each in leaps),
        *(Alarm(each.onset) for each in drifts),
        *(Alarm(each.onset, not each.has_converged) for each in collapses),
    ]


def noises(random):
    steps = np.arange(POINTS)
    level, normal = 2 + 8 / np.sqrt(1 + steps / 300), random.normal(size=POINTS)

    def wandering(memory):
        return np.array(list(accumulate(normal * (1 - memory**2) ** 0.5, lambda past, new: memory * past + new)))

    def now_and_then(share):
        return random.random(POINTS) < share

    return {
        "Gaussian": level + 0.05 * normal,
        "heavy-tailed": level + 0.05 * random.standard_t(3, POINTS),
        "log-normal": level * np.exp(0.7 * normal),
        "log-normal, near zero": (level - 1.9) * np.exp(1.5 * normal),
        "exponential": level * random.exponential(size=POINTS),
        "wandering by 10% over 10 points": level * np.exp(0.1 * wandering(0.9)),
        "wandering by 10% over 50 points": level * np.exp(0.1 * wandering(0.98)),
        "wandering by 5% over 200 points": level * np.exp(0.05 * wandering(0.995)),
        "wandering by 40% over 10 points": level * np.exp(0.4 * wandering(0.9)),
        "sparse": level * now_and_then(0.01) * random.random(POINTS),
        "signed": 0.1 * random.standard_t(3, POINTS),
        "negative": level - 6 + 0.1 * normal,
        "falling through zero": level - 2.6 + 0.02 * normal,
        "a sawtooth of 50 points": level * (1 + 0.3 * (steps % 50) / 50) + 0.02 * normal,
        "a sawtooth of 500 points": level * (1.3 - 0.3 * (steps % 500) / 500) + 0.02 * normal,
        "hard batches": level * (1 + now_and_then(0.002) * random.uniform(0, 0.5, POINTS)) + 0.03 * normal,
        "two kinds of batch": np.where(now_and_then(0.05), 3, 1) * level + 0.03 * normal,
        "a penalty with lone explosions": steps / POINTS * 0.04 * np.exp(normal) * np.where(now_and_then(1e-3), 1e6, 1),
    }


def thinned(steps, losses, norms, rates):
    """As it would have been logged less often, as a sample or a mean, and from a later step on."""
    for every in (1, 3, 10, 30, 100):
        for first in (0, 7, 200):
            if (count := (len(steps) - first) // every) >= 6:
                kept = slice(first + every - 1, first + count * every, every)
                means = losses[first : kept.stop].reshape(count, every).mean(axis=1)
                for each in (losses[kept], means)[: 1 + (every > 1)]:
                    yield steps[kept], each, norms[kept], rates[kept]


def spoilt(losses, onset):
    """Each fault with its losses, and how near to the onset it must be dated."""
    since = np.arange(len(losses)) - onset
    level, smooth = np.median(losses[onset - 16 : onset]), np.convolve(losses, np.ones(51) / 51, "same")
    height = (since >= 0) * level
    for factor in (1.5, 3):
        yield f"a spike of {factor} times", losses + (factor - 1) * height * np.exp(-since.clip(0) / 4), ROWS
        yield f"a leap of {factor} times", losses + (factor - 1) * height, ROWS
    doubling = losses / smooth.clip(1e-9) * level * (1 + since / since[-1])
    yield "a slow doubling", np.where(since >= 0, doubling, losses), SLOW_ROWS
    yield "swings of a half", losses + height / 2 * np.sin(1.3 * since), SLOW_ROWS


def healthy_lines():
    with tempfile.TemporaryDirectory() as scratch:
        for part, folder in parts(Path(scratch)).items():
            for name, truth, columns in curves(folder) if "held out" not in part else ():
                if truth["label"] == "healthy":
                    shown = {key: np.where(columns[key] == BLANK, np.nan, columns[key]) for key in columns.dtype.names}
                    missing = np.full(len(columns), np.nan)
                    others = (shown.get(key, missing) for key in ("loss", "grad_norm", "learning_rate"))
                    yield name, (shown["step"].astype(int), *others)


def main():
    random = np.random.default_rng(0)
    for name, losses in noises(random).items():
        alarms = judge(np.arange(POINTS), losses, random.lognormal(0, 0.3, POINTS), np.full(POINTS, np.nan))
        print(f"{name}: {sum(each.warns for each in alarms)} warnings in {POINTS:,} points")
    hits, tries = Counter(), Counter()
    for name, lines in healthy_lines():
        kind = "contested" if name.startswith(CONTESTED) else "other"
        for each in thinned(*lines):
            tries[key := f"thinned {kind} runs that warn"] += 1
            hits[key] += any(alarm.warns for alarm in judge(*each))
        steps, losses, norms, rates = (line[:4000] for line in lines)
        for onset in (int(len(steps) * share) for share in (0.25, 0.5, 0.7) if kind == "other"):
            for fault, faulty, near in spoilt(losses, onset):
                rows = steps.searchsorted([alarm.step for alarm in judge(steps, faulty, norms, rates)])
                tries[key := f"{fault} found"] += 1
                hits[key] += bool((np.abs(rows - onset) <= near).any())
    for key, count in tries.items():
        print(f"{key}: {hits[key]} of {count}")


main()
