"""Train the PyTorch cases under msprobe: `python -m benchmarks.field.train_torch FOLDER`."""

import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it on first use, so it is paid for once, before the forks
import torch.distributed as dist
from msprobe.pytorch import PrecisionDebugger

from benchmarks.field import torch_faults, torch_habits, torch_libraries  # noqa: F401  (they register their cases)
from benchmarks.field.cases import CASES, write_truth


def train(folder, name, rank, store):
    build, dump, _ = CASES[name]
    torch.set_num_threads(1)
    if dump["ranks"] > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}/group", rank=rank, world_size=dump["ranks"])
    task = dump.get("task", "statistics")
    settings = {"task": task, "dump_path": str(folder / name), "rank": [], "step": [], "level": dump["level"]}
    settings |= {"risk_level": dump.get("risk_level", "FOCUS"), task: {"scope": [], "list": [], "data_mode": ["all"]}}
    Path(store, f"{rank}.json").write_text(json.dumps(settings))
    debugger = PrecisionDebugger(config_path=f"{store}/{rank}.json")
    torch.manual_seed(0)
    model, step = build()
    losses = []
    for number in range(dump["steps"]):
        debugger.start(model=model)
        loss = step(number)
        debugger.stop()
        debugger.step()
        losses.append(loss.item())
    if dump["ranks"] > 1:
        dist.barrier()
    if rank == 0:
        write_truth(
            folder, name, losses, [key for key, value in model.state_dict().items() if not value.isfinite().all()]
        )


def main(folder):
    """msprobe serves one run per process."""
    for name, (_, dump, _) in CASES.items():
        if not (folder / f"{name}.truth.json").exists():
            shutil.rmtree(folder / name, ignore_errors=True)
            with tempfile.TemporaryDirectory() as store:
                fork = multiprocessing.get_context("fork").Process
                workers = [fork(target=train, args=(folder, name, rank, store)) for rank in range(dump["ranks"])]
                for worker in workers:
                    worker.start()
                for worker in workers:
                    worker.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
