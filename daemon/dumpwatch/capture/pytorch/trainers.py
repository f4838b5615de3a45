"""What the capture knows of the libraries that run a training loop, or save its checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Trainer(NamedTuple):
    module: str
    method: str
    """Of the module's class `Trainer`: what runs the whole of a training."""
    steps: Callable[[Any], int]
    """How many it has made, those before a resume included."""


def _lightning_steps(trainer: Any) -> int:
    # Its `global_step` counts each optimizer's steps. This is the number under which it logs.
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


TRAINERS = (
    Trainer("transformers.trainer", "train", lambda trainer: int(trainer.state.global_step)),
    Trainer("lightning.pytorch.trainer.trainer", "fit", _lightning_steps),
    Trainer("pytorch_lightning.trainer.trainer", "fit", _lightning_steps),
)


class Saver(NamedTuple):
    module: str
    function: str
    """It may be `Class.method`."""
    place: int
    keyword: str
    """Both say which argument is the path."""
    content: int | None = None
    """The argument that is saved, if it may be something other than a checkpoint."""


SAVERS = (
    Saver("torch", "save", 1, "f", content=0),
    Saver("safetensors.torch", "save_file", 1, "filename", content=0),
    Saver("torch.distributed.checkpoint", "save", 1, "checkpoint_id"),
    Saver("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint", 1, "filepath"),
    Saver("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint", 1, "filepath"),
)
