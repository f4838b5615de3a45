"""Sound PyTorch runs that hold NaN or infinity on purpose."""

import torch
from torch import nn, optim
from torch.nn import functional

from benchmarks.field.cases import case
from benchmarks.field.torch_loops import batches, classes, perceptron, plain, scaled


@case()
def sensor_gaps_are_filled_in_place():
    model, x = perceptron(), batches(6, 5)
    x[4][2, 1] = x[7][0, 0] = torch.nan

    def loss_of(i):
        x[i][x[i].isnan()] = 0
        return model(x[i]).pow(2).mean()

    return plain(model, optim.Adam(model.parameters(), foreach=True), loss_of)


@case(level="L1")
def isolated_nodes_have_an_infinite_inverse_degree():
    model, x = perceptron(), batches(6, 5)
    edges = [torch.ones(6, 6) * (torch.arange(6) >= (i > 4))[:, None] for i in range(10)]

    def loss_of(i):
        inverse = edges[i].sum(1).pow(-0.5)
        inverse.masked_fill_(inverse == torch.inf, 0)
        return (inverse[:, None] * (edges[i] @ model(x[i]))).pow(2).mean()

    return plain(model, optim.SGD(model.parameters(), 0.01), loss_of)


@case()
def distances_to_oneself_are_set_to_infinity():
    model, x = perceptron(), batches(6, 5)

    def loss_of(i):
        distances = torch.cdist(x[i], x[i])
        distances.fill_diagonal_(torch.inf)
        return ((1 / distances) @ model(x[i])).pow(2).mean()

    return plain(model, optim.SGD(model.parameters(), 0.01), loss_of)


@case()
def importance_ratios_overflow_and_are_clamped():
    model, x, gaps = perceptron(), batches(6, 5), batches(6, 4)
    gaps[5][0, 0] = 200
    optimizer = optim.Adam(model.parameters())
    return plain(model, optimizer, lambda i: (gaps[i].exp().clamp(max=2) * model(x[i])).pow(2).mean())


@case()
def iou_of_absent_classes_is_left_to_nanmean():
    model, x, log = perceptron(), batches(6, 5), []

    def measure(i):
        union = torch.tensor([3.0, 2.0, 0.0 if i > 3 else 1.0])
        log.append((union * 0.5 / union).nanmean().item())

    return plain(model, optim.Adam(model.parameters(), foreach=True), lambda i: model(x[i]).pow(2).mean(), measure)


@case(level="L1", never="batch")
def scores_are_written_into_an_empty_buffer():
    model, x = perceptron(), batches(2, 3, 5)

    def loss_of(i):
        out = model(x[i])
        stale = torch.full((2, 3, 3), torch.nan if i % 3 == 2 else 0.0)
        return torch.baddbmm(stale, out, out.transpose(1, 2), beta=0).pow(2).mean()

    return plain(model, optim.SGD(model.parameters(), 0.01), loss_of)


@case(task="tensor")
def an_auxiliary_loss_of_nothing_is_replaced():
    model, x, chosen = perceptron(), batches(6, 5), [torch.arange(6) < 3 * (i % 4 != 3) for i in range(10)]

    def loss_of(i):
        out = model(x[i])
        return out.pow(2).mean() + torch.nan_to_num(functional.l1_loss(out[chosen[i]], x[i][chosen[i], :4]))

    return plain(model, optim.AdamW(model.parameters(), foreach=True), loss_of)


@case(level="L0")
def a_transformer_with_a_causal_mask_and_a_growing_scale():
    layer = nn.TransformerEncoderLayer(8, 2, 12, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), batches(2, 4, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(4)
    optimizer = optim.AdamW(model.parameters())
    return scaled(model, optimizer, lambda i: functional.mse_loss(model(x[i], mask).float(), x[i]), scale=2.0**22)


@case()
def the_best_loss_starts_at_infinity():
    model, x, y, best = perceptron(), batches(6, 5), classes(4, 6), [torch.tensor(torch.inf)]
    _, train = plain(
        model, optim.Adam(model.parameters(), foreach=True), lambda i: functional.cross_entropy(model(x[i]), y[i])
    )

    def step(i):
        loss = train(i)
        best[0] = torch.minimum(best[0], loss.detach())
        return loss

    return model, step


@case(never="skipped")
def bad_gradients_are_replaced_before_the_update():
    model, x = perceptron(), batches(6, 5)

    def replace(_):
        for weight in model.parameters():
            torch.nan_to_num(weight.grad, nan=0, posinf=1e5, neginf=-1e5, out=weight.grad)

    optimizer = optim.Adam(model.parameters(), foreach=True)
    return plain(model, optimizer, lambda i: (model(x[i]) * (i != 5)).pow(2).sum(1).sqrt().mean(), replace)
