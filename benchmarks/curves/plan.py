"""The runs whose curves measure the rules. What became of each is not planned: `truth.json` labels it afterwards."""

from typing import NamedTuple


class Run(NamedTuple):
    task: str
    rate: float
    habit: str = ""
    """Something ordinary that the job does, or a mishap in its middle; `train.py` has them all."""
    schedule: str = "cosine"
    steps: int = 1200
    every: int = 1
    """The loss is logged as a mean over so many steps, as the Trainer does."""
    seed: int = 0

    @property
    def name(self):
        every = f"every{self.every}" if self.every > 1 else ""
        return "-".join(filter(None, [self.task, f"{self.rate:g}", self.schedule, self.habit, every]))


def sweep(task, rates, **options):
    return [Run(task, rate, **options) for rate in rates]


TUNING = [
    *sweep("gpt", [3e-3, 3e-2, 0.1, 0.3], schedule="constant"),
    *sweep("gpt", [0.2], schedule="ramp"),
    Run("gpt", 1e-2, schedule="restarts"),
    Run("gpt", 1e-2, "single_sample"),
    Run("gpt", 5e-3, "few_samples"),
    Run("gpt", 5e-3, "sorted_batches"),
    Run("gpt", 5e-3, "corrupt_batches"),
    Run("gpt", 5e-3, "lost_weights"),
    Run("gpt", 5e-3, "rate_burst"),
    Run("gpt", 5e-3, "shuffled_labels", every=10, steps=2000),
    *sweep("postnorm", [2e-3, 1e-2], schedule="constant"),
    *sweep("postnorm", [2e-2, 6e-2], schedule="ramp"),
    *sweep("cnn", [0.02, 0.1, 0.3], schedule="constant"),
    *sweep("cnn", [0.5, 2], schedule="ramp"),
    Run("cnn", 0.05, schedule="restarts"),
    Run("cnn", 0.05, "single_sample"),
    Run("cnn", 0.03, "rate_jump"),
    Run("cnn", 0.03, "no_zero_grad"),
    Run("cnn", 0.03, "unscaled_inputs"),
    *sweep("resnet", [0.1, 1], schedule="steps"),
    Run("resnet", 0.1, schedule="ramp", every=10, steps=2000),
    Run("resnet", 0.1, "lost_weights"),
    *sweep("diffusion", [1e-3, 1e-2, 4e-2], schedule="constant"),
    Run("diffusion", 0.1, schedule="ramp"),
    Run("diffusion", 2e-3, "single_sample"),
    *sweep("autoencoder", [1e-3, 1e-2], schedule="constant"),
    Run("autoencoder", 0.1, schedule="ramp"),
    Run("autoencoder", 3e-3, "lost_optimizer", schedule="constant"),
    *sweep("gan", [2e-4, 1e-3], schedule="constant", steps=2000),
    *sweep("reinforce", [3e-3, 2e-2, 0.3], schedule="constant", steps=600),
    *sweep("dqn", [5e-4, 3e-3], schedule="constant", steps=3000),
    *sweep("grpo", [1e-3, 1e-2, 0.1], schedule="constant", steps=800),
    # Long runs give a rare false alarm its chance.
    Run("cnn", 0.01, steps=12_000),
    Run("resnet", 0.05, schedule="restarts", steps=8000),
    Run("diffusion", 2e-3, steps=12_000),
    Run("autoencoder", 2e-3, schedule="constant", steps=12_000),
]

TUNING += [
    run._replace(seed=1)
    for run in [
        *sweep("lstm", [1, 4, 12], schedule="constant"),
        Run("lstm", 30, schedule="ramp"),
        Run("lstm", 2, "few_samples"),
        Run("lstm", 2, "corrupt_batches"),
        Run("lstm", 2, "lost_weights", every=5),
        *sweep("vit", [1e-3, 1e-2, 3e-2], schedule="constant"),
        Run("vit", 0.1, schedule="ramp"),
        Run("vit", 3e-3, schedule="restarts"),
        Run("vit", 2e-3, "rate_burst"),
        Run("vit", 2e-3, "shuffled_labels"),
        *sweep("vae", [1e-3, 2e-2], schedule="constant"),
        Run("vae", 0.1, schedule="ramp"),
        Run("vae", 2e-3, "rate_jump"),
        *sweep("ppo", [1e-3, 1e-2, 0.2], schedule="constant", steps=800),
        *sweep("dpo", [3e-4, 3e-3], steps=800),
        Run("postnorm", 3e-2, schedule="slow_warm_up"),
        Run("gpt", 0.15, schedule="slow_warm_up"),
        Run("gpt", 8e-3, "no_zero_grad"),
        Run("gan", 5e-4, schedule="constant", steps=2000),
    ]
]

# Each has another seed and rate than its task has above. Whoever changes a rule for their sake must move them there.
HELD_OUT = [
    run._replace(seed=2)
    for run in [
        *sweep("gpt", [6e-3, 6e-2], schedule="constant", steps=800),
        Run("gpt", 0.25, schedule="ramp", steps=900),
        Run("gpt", 4e-3, "rate_jump", steps=700),
        Run("gpt", 7e-3, "corrupt_batches", schedule="constant", steps=700),
        Run("postnorm", 4e-3, "few_samples", steps=800),
        Run("postnorm", 4e-2, schedule="ramp", steps=800),
        Run("lstm", 3, "sorted_batches"),
        Run("lstm", 6, schedule="restarts"),
        Run("lstm", 50, schedule="ramp"),
        Run("lstm", 2.5, "rate_burst"),
        Run("lstm", 1.5, "shuffled_labels", every=5, steps=1500),
        *sweep("cnn", [0.015, 0.06], schedule="steps"),
        Run("cnn", 1, schedule="ramp"),
        Run("cnn", 0.04, "lost_weights"),
        Run("cnn", 0.025, "rate_burst"),
        Run("resnet", 0.07, schedule="restarts"),
        Run("resnet", 0.04, "unscaled_inputs"),
        Run("resnet", 0.6, schedule="ramp"),
        *sweep("vit", [4e-3], steps=900),
        Run("vit", 0.06, schedule="slow_warm_up", steps=900),
        Run("vit", 1.5e-3, "lost_weights", every=4, steps=900),
        *sweep("diffusion", [4e-3], steps=3000),
        Run("diffusion", 0.06, schedule="ramp"),
        Run("diffusion", 3e-3, "rate_jump"),
        Run("autoencoder", 5e-3, schedule="restarts"),
        Run("autoencoder", 0.05, schedule="ramp"),
        Run("autoencoder", 4e-3, "lost_optimizer", schedule="constant"),
        Run("vae", 4e-3, "single_sample"),
        Run("vae", 3e-3, "rate_burst"),
        *sweep("gan", [3e-4], schedule="constant", steps=2000),
        *sweep("reinforce", [6e-3], schedule="constant", steps=500),
        *sweep("dqn", [1e-3], schedule="constant", steps=2000),
        *sweep("grpo", [3e-3, 0.2], schedule="constant", steps=800),
        *sweep("ppo", [3e-3, 3e-2], schedule="constant", steps=800),
        *sweep("dpo", [1e-3, 2e-2], steps=600),
    ]
]
