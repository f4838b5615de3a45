"""Three jobs with their real writers: `python job.py FOLDER`. Each prints its name and waits for a line, unfinished."""

import sys

import torch
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainerCallback, TrainingArguments

RUINED = 12


def pause(name):
    print("paused", name, flush=True)
    input()


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(inputs), labels)}


class Ruin(TrainerCallback):
    def __init__(self, name):
        self.name = name

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step + 1 == RUINED:
            model.weight.data[0, 0] = torch.nan
        if state.global_step == 20:
            pause(self.name)


def loop(folder):
    with SummaryWriter(folder) as writer:
        writer.add_text("notes", "no number")
        for step in range(21):
            writer.add_scalar("Loss/train", torch.nan if step >= RUINED else 9 / (9 + step), step)
            writer.add_scalars("accuracy", {"train": step / 30, "val": step / 40}, step)
            writer.add_histogram("weights", torch.randn(9), step)
        pause("loop")


def trainer(folder, name, report_to):
    data = [{"inputs": row, "labels": row.argmax()} for row in torch.randn(64, 4)]
    options = {"max_steps": 24, "logging_steps": 1, "save_steps": 10, "use_cpu": True, "disable_tqdm": True}
    arguments = TrainingArguments(f"{folder}/{name}", report_to=report_to, **options)
    Trainer(Model(4, 4), arguments, train_dataset=data, callbacks=[Ruin(name)]).train()


torch.manual_seed(0)
loop(f"{sys.argv[1]}/loop")
trainer(sys.argv[1], "events", "tensorboard")
trainer(sys.argv[1], "states", "none")
