"""Two healthy pipeline stages on gloo, under msprobe. Usage: pipeline_stages.py DUMP L0|L1|mix same|own DTYPE."""

import json
import os
import sys

import torch
import torch.distributed as dist


def train(rank, dump, level, seed, dtype):
    dist.init_process_group("gloo", init_method=f"file://{dump}.store", rank=rank, world_size=2)
    from msprobe.pytorch import PrecisionDebugger

    with open(f"{dump}.{rank}.json", "w") as file:
        json.dump({"task": "statistics", "dump_path": dump, "level": level, "statistics": {}}, file)
    debugger, dtype = PrecisionDebugger(config_path=file.name), getattr(torch, dtype)
    torch.manual_seed(0 if seed == "same" else rank)
    layers = [each for _ in range(4) for each in (torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers).to(dtype)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(8):
        debugger.start(model=model)
        optimizer.zero_grad()
        passed = torch.zeros(6, 8, dtype=dtype)
        if rank == 0:
            result = model(torch.randn(6, 8, dtype=dtype))
            dist.send(result.detach(), 1)
            dist.recv(passed, 1)
            result.backward(passed)
        else:
            dist.recv(passed, 0)
            (model(passed.requires_grad_()) - 0.5).pow(2).mean().backward()
            dist.send(passed.grad, 0)
        optimizer.step()
        debugger.stop()
        debugger.step()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, (os.path.abspath(sys.argv[1]), *sys.argv[2:]), nprocs=2)
