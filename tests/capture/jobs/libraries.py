"""The network of styles.py under a library's loop: `libraries.py LIBRARY [bad]`."""

import sys

import torch
from kit import fingerprint
from styles import STEPS, Net, adam, batches
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def loader(micro_batches=1, at=5):
    columns = zip(*batches(micro_batches * STEPS, micro_batches * at))
    return DataLoader(TensorDataset(*map(torch.cat, columns)), 8)


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, mixed_precision="bf16")
    model, optimizer, data = accelerator.prepare(
        net := Net(), adam(net), loader(2, 5 if accelerator.is_main_process else -1)
    )
    for x, gain, y in data:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x, gain), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    fingerprint(net)


def lightning(**options):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.net(*batch[:2]), batch[2])
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, _):
            self.log("validation", F.cross_entropy(self.net(*batch[:2]), batch[2]))

        def configure_optimizers(self):
            return adam(self)

    saving = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, callbacks=[saving], **quiet, **options
    )
    trainer.fit(task := Task(), loader(2), loader(at=-1))
    fingerprint(task, dict(trainer.callback_metrics))


def lightning_ddp():
    lightning(strategy="ddp_fork", devices=2, use_distributed_sampler=False)


torch.manual_seed(0)
globals()[sys.argv[1]]()
