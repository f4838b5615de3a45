"""A small real job with the probe, run by a peer's Python: one stage is slow, or the job ends in some way.

Stages sleep, so that the result does not depend on the machine's load. The times of events go to `events` in the
dump folder.
"""

import argparse
import os
import signal
import sys
import time

import numpy as np
import probe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("framework", choices=["mindspore", "torch"])
parser.add_argument("folder")
parser.add_argument("--slow", default="consumer")
parser.add_argument("--then", help="the stage that is slow instead from row 400 on")
parser.add_argument("--row-seconds", type=float, default=0.01)
parser.add_argument("--shape", default="chain", choices=["chain", "zip", "concat", "functions", "model"])
parser.add_argument("--processes", action="store_true")
parser.add_argument("--hang", help="the stage that stops for good")
parser.add_argument("--end", choices=["kill", "exception", "break"])
parser.add_argument("--pauses", type=float, default=0, help="seconds of checkpoint, and of evaluation, after epoch 0")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--rows", type=int, default=800)
args = parser.parse_args()
BATCH, FAULT_ROW, CHANGE_ROW = 8, 333, 400


def event(name):
    with open(os.path.join(args.folder, "events"), "a") as file:
        print(name, time.time(), file=file)


def work(stage, row, rows=1):
    if stage == args.hang and row >= FAULT_ROW:
        event("fault")
        time.sleep(3600)
    if stage == args.slow:
        time.sleep(args.row_seconds * rows)


class Source:
    def __init__(self, stage="source", rows=args.rows):
        self.stage, self.rows = stage, rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if index >= self.rows:
            raise IndexError(index)
        work(self.stage, index)
        return (np.full(4, index, np.float32),)


def first(x):
    work("first", x[0])
    return x


def second(x):
    work("second", x[0])
    return x


def keep(x):
    work("filter", x[0])
    return True


def collate(rows, info):
    work("batch", rows[0][0], BATCH)
    return (rows,)


def mindspore_data():
    import mindspore.dataset as ds

    def source(stage="source"):
        return ds.GeneratorDataset(Source(stage), ["x"], shuffle=False)

    options = {"num_parallel_workers": 1 + args.processes, "python_multiprocessing": args.processes}
    if args.shape == "zip":
        data = ds.zip((source().map(first, **options), source("other").map(second, **options).rename("x", "y")))
    elif args.shape == "concat":
        data = source().map(first, **options) + source("other").map(second, **options)
    elif args.shape == "functions":
        data = source().filter(keep, num_parallel_workers=1).map(first, **options).shuffle(16)
        return data.batch(BATCH, per_batch_map=collate, input_columns=["x"], **options)
    else:
        data = source().map(first, **options).map(second, **options)
    return data.batch(BATCH)


def train_model(data):
    import mindspore as ms

    class Step(ms.Callback):
        def on_train_step_end(self, context):
            if context.original_args().cur_step_num == 1:
                event("first batch")
            work("consumer", 0, BATCH)

    class Net(ms.nn.Cell):
        def construct(self, x):
            return x.sum()

    ms.set_context(mode=ms.GRAPH_MODE)
    ms.Model(Net()).train(args.epochs, data, [Step()], dataset_sink_mode=False)


def write_weights():
    deadline = time.monotonic() + args.pauses
    with open(os.path.join(args.folder, "weights"), "wb", buffering=0) as file:
        while time.monotonic() < deadline:
            file.seek(0)
            file.write(bytes(1 << 20))
            time.sleep(0.2)


def evaluate():
    time.sleep(args.pauses)


def main():
    if args.framework == "torch":
        from torch.utils.data import DataLoader

        data = DataLoader(Source(), batch_size=BATCH, num_workers=2 * args.processes)
    else:
        data = mindspore_data()
    data = probe.watch(data, args.folder)
    if args.shape == "model":
        train_model(data)
        return
    for epoch in range(args.epochs):
        for step, batch in enumerate(data):
            if not step and not epoch:
                event("first batch")
            if args.then and step * BATCH == CHANGE_ROW:
                event("change")
                args.slow = args.then
            if args.shape == "chain":
                assert int(batch[0][0][0]) == step * BATCH, "the data changed"
            work("consumer", step * BATCH, BATCH)
            if args.end and step * BATCH >= FAULT_ROW:
                event("fault")
                if args.end == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if args.end == "exception":
                    raise RuntimeError("out of memory")
                return
        if args.pauses and not epoch:
            write_weights()
            evaluate()


if __name__ == "__main__":
    sys.exit(main())
