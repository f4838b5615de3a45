"""Two ranks that get the same batches, by mistake or by design."""

import torch
import torch.distributed as dist
from kit import on_ranks
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.bugs.parts import Net, batch, case, fit, main, mlp


def from_loader(model, rank, splits):
    data = TensorDataset(*batch(400))
    batches = iter(DataLoader(data, 16, sampler=DistributedSampler(data) if splits else None))
    torch.manual_seed(rank)

    def loss(model):
        x, y = next(batches)
        return F.cross_entropy(model(x), y)

    fit(model, 10, loss=loss)


@case("same_batches", 0, says="DistributedSampler")
def no_sampler_and_dropout_of_its_own():
    on_ranks(lambda rank: from_loader(DistributedDataParallel(mlp(nn.Dropout(0.2))), rank, False), 2)


@case()
def with_a_sampler():
    on_ranks(lambda rank: from_loader(DistributedDataParallel(mlp(nn.Dropout(0.2))), rank, True), 2)


def sharded(rank, splits):
    from torch.distributed.fsdp import fully_shard

    from_loader(fully_shard(mlp(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,))), rank, splits)


@case("same_batches", 0, dump=False)
def fsdp_with_no_sampler():
    on_ranks(lambda rank: sharded(rank, False), 2)


@case(dump=False)
def fsdp_with_a_sampler():
    on_ranks(lambda rank: sharded(rank, True), 2)


@case("same_batches", 0)
def one_seed_for_the_tokens_of_all_ranks():
    def loss(model):
        tokens = torch.randint(6, (64,))
        return F.cross_entropy(model(tokens), tokens)

    on_ranks(lambda _: fit(DistributedDataParallel(nn.Sequential(nn.Embedding(6, 16), mlp())), loss=loss), 2)


@case()
def tokens_with_equal_extremes():
    def train(rank):
        model = DistributedDataParallel(nn.Sequential(nn.Embedding(6, 16), mlp()))
        torch.manual_seed(rank)
        fit(model, loss=lambda model: F.cross_entropy(model(tokens := torch.randint(6, (64,))), tokens))

    on_ranks(train, 2)


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(_, part):
        dist.all_reduce(whole := part.clone())
        return whole

    @staticmethod
    def backward(_, gradient):
        return gradient


def split_by_hand(seed):
    torch.manual_seed(seed)
    model = Net(lambda self, x: Sum.apply(self.shard(x)), shard=mlp())
    torch.manual_seed(7)
    fit(model)


@case()
def tensor_parallel_by_hand():
    on_ranks(split_by_hand, 2)


@case()
def tensor_parallel_with_equal_shards():
    on_ranks(lambda _: split_by_hand(0), 2)


@case(dump=False)
def tensor_parallel_by_dtensor():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def train(_):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fit(parallelize_module(mlp()[:3], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))

    on_ranks(train, 2)


@case()
def batch_sent_by_the_first_rank():
    def loss(model):
        x, y = batch()
        dist.broadcast(x, 0)
        dist.broadcast(y, 0)
        return F.cross_entropy(model(x), y)

    on_ranks(lambda _: fit(mlp(), loss=loss), 2)


@case()
def ensemble_on_the_same_data():
    def train(rank):
        torch.manual_seed(rank)
        model = mlp()
        torch.manual_seed(7)
        fit(model)

    on_ranks(train, 2)


@case()
def one_grid_and_targets_of_their_own():
    def train(rank):
        model, grid = DistributedDataParallel(mlp()), torch.randn(32, 16)
        torch.manual_seed(rank)
        fit(model, loss=lambda model: F.cross_entropy(model(grid), torch.randint(6, (32,))))

    on_ranks(train, 2)


if __name__ == "__main__":
    main(globals())
