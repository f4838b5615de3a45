"""The same bugs, where they can happen under the Trainer, Lightning and Accelerate, and those libraries' sound runs."""

import os

import lightning
import torch
import transformers
from accelerate import Accelerator
from kit import on_ranks
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from benchmarks.bugs.layers import Head, killed, three
from benchmarks.bugs.parts import batch, case, launch, main, mlp


def loader(batches=12, size=16):
    return DataLoader(TensorDataset(*batch(batches * size)), size)


# The Trainer

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def text():
    tokens = (torch.arange(12) * torch.randint(1, 4, (512, 1)) + torch.randint(32, (512, 1))) % 32
    return [{"input_ids": each, "labels": each} for each in tokens]


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **SIZES))


def trainer(model, data=None, resume=None, optimizers=(None, None), **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments("saved", **{"max_steps": 12, "learning_rate": 3e-3, **quiet, **options})
    data = data or text()
    transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8], optimizers=optimizers).train(
        resume
    )


@case(dump=False)
def trainer_with_accumulation_warm_up_and_validation():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2))
    trainer(model, gradient_accumulation_steps=2, warmup_steps=4, eval_strategy="steps", eval_steps=4)


@case(dump=False)
def trainer_with_an_unused_pooler():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert, self.head = transformers.BertModel(transformers.BertConfig(**SIZES)), nn.Linear(16, 32)

        def forward(self, input_ids, labels):
            return {"loss": F.cross_entropy(self.head(self.bert(input_ids).last_hidden_state).mT, labels)}

    trainer(Tagger())


def adapted(reentrant):
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    model.base_model.model.lm_head.requires_grad_(True)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.disable_input_require_grads()  # as before the library did this by itself
    trainer(model, warmup_steps=4)


@case("no_gradient", 0, says="use_reentrant=False", dump=False)
def trainer_with_lora_in_a_reentrant_checkpoint():
    adapted(True)


@case(dump=False)
def trainer_with_lora():
    adapted(False)


@case("no_update", 4, dump=False)
def trainer_with_too_short_a_schedule():
    optimizer = torch.optim.AdamW((model := llama()).parameters(), 3e-3)
    trainer(model, optimizers=(optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)))


@case("dead_activation", 0, dump=False)
def trainer_with_a_dead_layer():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    killed(model.bert.encoder.layer[0].intermediate.dense)
    trainer(model)


def trainer_resumes(keeps_state):
    options = {"save_strategy": "steps", "save_steps": 40, "per_device_train_batch_size": 64, "learning_rate": 0.04}
    if not launch():
        trainer(llama(), max_steps=40, **options)
    elif keeps_state:
        trainer(llama(), resume="saved/checkpoint-40", max_steps=52, **options)
    else:
        trainer(transformers.LlamaForCausalLM.from_pretrained("saved/checkpoint-40"), **options)


@case("lost_state", 0, launches=2, dump=False)
def trainer_started_from_its_own_checkpoint():
    trainer_resumes(False)


@case(launches=2, dump=False)
def trainer_resumed():
    trainer_resumes(True)


# Lightning


class Task(lightning.LightningModule):
    def __init__(self, net, schedule=lambda step: 1, rate=3e-3):
        super().__init__()
        self.net, self.schedule, self.rate = net, schedule, rate

    def training_step(self, data, _):
        return F.cross_entropy(self.net(data[0]), data[1])

    validation_step = training_step

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.rate)
        return [optimizer], [{"scheduler": LambdaLR(optimizer, self.schedule), "interval": "step"}]


def lit(task, data=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    runner = lightning.Trainer(**{"max_epochs": 1, "enable_checkpointing": False, **quiet, **options})
    runner.fit(task, loader() if data is None else data, loader(2))
    return runner


@case(dump=False)
def lightning_with_accumulation_and_validation():
    lit(Task(mlp(nn.BatchNorm1d(24), nn.Dropout(0.1))), max_epochs=3, accumulate_grad_batches=3, val_check_interval=6)


def manual(zeroes, steps):
    class Manual(Task):
        def training_step(self, data, _):
            if zeroes:
                self.optimizers().zero_grad()
            self.manual_backward(super().training_step(data, _))
            if steps:
                self.optimizers().step()

    task = Manual(mlp())
    task.automatic_optimization = False
    lit(task)


@case("stale_gradient", 1, dump=False)
def lightning_by_hand_with_no_zero_grad():
    manual(False, True)


@case("no_update", 0, dump=False)
def lightning_by_hand_with_no_step():
    manual(True, False)


@case("eval_mode", 6, dump=False)
def lightning_with_a_callback_that_samples():
    class Samples(lightning.Callback):
        def on_train_epoch_end(self, _, task):
            with torch.no_grad():
                task.eval().net(batch()[0])

    lit(Task(mlp(nn.Dropout(0.2))), loader(6), max_epochs=3, callbacks=[Samples()])


@case("no_gradient", 0, dump=False)
def lightning_with_detached_features():
    lit(Task(three(lambda self, x: self.head(self.middle(self.first(x).detach())))))


@case("growth", 6, dump=False)
def lightning_with_growing_logits():
    class Swells(Task):
        def on_train_batch_end(self, *_):
            for layer in (self.net.query, self.net.key) if self.global_step > 5 and self.net.largest < 800 else ():
                layer.weight.data *= 1.1

    lit(Swells(Head(True)), loader(40))


@case("lost_state", 0, launches=2, dump=False)
def lightning_with_load_from_checkpoint():
    options = {"net": mlp(), "schedule": lambda step: max(0.02, 1 - step / 40), "rate": 0.1}
    task = Task.load_from_checkpoint("last.ckpt", **options) if launch() else Task(**options)
    lit(task, loader(12 if launch() else 40, 256)).save_checkpoint("last.ckpt")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader())


@case("same_batches", 0, dump=False)
def lightning_with_a_stream_that_is_not_split():
    lit(Task(mlp()), DataLoader(Stream(), None), strategy="ddp_fork", devices=2)


@case(dump=False)
def lightning_on_two_ranks():
    lit(Task(mlp()), loader(24), strategy="ddp_fork", devices=2)


# Accelerate


def accelerated(zeroes=True, steps=True, trains=True, prepares_data=True):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, data = mlp(nn.Dropout(0.2)), loader(48)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
    for number, (x, y) in enumerate(accelerator.prepare(data) if prepares_data else data):
        with accelerator.accumulate(model):
            accelerator.backward(loss := F.cross_entropy(model(x), y))
            if steps:
                optimizer.step()
            if zeroes:
                optimizer.zero_grad()
        accelerator.gather(loss.detach())
        if number == 9:
            with torch.no_grad():
                model.eval()(x)
            model.train(trains)


def accelerated_on_ranks(**options):
    def train(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT="0")
        accelerated(**options)

    on_ranks(train, 2)


@case(dump=False)
def accelerate_on_two_ranks():
    accelerated_on_ranks()


@case("same_batches", 0, dump=False)
def accelerate_with_a_loader_that_is_not_prepared():
    accelerated_on_ranks(prepares_data=False)


@case("stale_gradient", 1, dump=False)
def accelerate_with_no_zero_grad():
    accelerated(zeroes=False)


@case("no_update", 0, dump=False)
def accelerate_with_no_step():
    accelerated(steps=False)


@case("eval_mode", 5, dump=False)
def accelerate_left_in_eval_mode():
    accelerated(trains=False)


if __name__ == "__main__":
    main(globals())
