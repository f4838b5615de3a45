"""PyTorch runs that go wrong."""

import torch
from torch import nn, optim
from torch.nn import functional

from benchmarks.field.cases import case
from benchmarks.field.torch_loops import batches, classes, perceptron, plain, scaled


@case("warning", 3, "*nll_loss.0.forward", says="Every label", never="epsilon", level="L1", recovered_iteration=4)
def segmentation_mask_is_all_void():
    model, x, y = nn.Conv2d(2, 3, 1), batches(2, 2, 4, 4), classes(3, 2, 4, 4)
    y[3][:] = 255
    return plain(
        model,
        optim.SGD(model.parameters(), 0.1),
        lambda i: functional.nll_loss(model(x[i]).log_softmax(1), y[i], ignore_index=255),
    )


@case("critical", 4, "*cross_entropy*", says="Every label", never="the weights", recovered_iteration=8)
def four_batches_are_all_padding():
    model, x, y = perceptron(), batches(6, 5), classes(4, 6)
    for labels in y[4:8]:
        labels[:] = 0
    optimizer = optim.RMSprop(model.parameters(), foreach=True)
    return plain(model, optimizer, lambda i: functional.cross_entropy(model(x[i]), y[i], ignore_index=0))


@case("warning", 6, "*.mean.*", says="no elements", never="epsilon|scaler", last_good_iteration=5)
def no_positive_anchors():
    model, x, chosen = perceptron(), batches(6, 5), [torch.arange(6) < 3 * (i != 6) for i in range(10)]

    def loss_of(i):
        out = model(x[i])
        return out.pow(2).sum() / 24 + out[chosen[i]].abs().mean()

    return plain(model, optim.Adam(model.parameters()), loss_of)


@case("critical", 7, "*.std.*", says="single value", never="epsilon", level="L1", task="tensor")
def last_minibatch_has_one_advantage():
    model, x = perceptron(5, 1), [torch.randn(1 if i == 7 else 6, 5) for i in range(10)]

    def loss_of(i):
        advantage = x[i].sum(1)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return -(model(x[i]).squeeze(1) * advantage).mean()

    return plain(model, optim.Adam(model.parameters(), foreach=True), loss_of)


@case("critical", 2, "*CTCLoss*", says="too long", level="L0")
def ctc_input_is_shortened_by_a_stride():
    model = nn.ModuleDict({"net": nn.Sequential(perceptron(), nn.LogSoftmax(2)), "loss": nn.CTCLoss()})
    x, y = batches(5, 2, 5), torch.tensor([[1, 2, 3], [3, 1, 2]])
    frames = [torch.tensor([5, 2 if i == 2 else 5]) for i in range(10)]
    return plain(
        model,
        optim.SGD(model.parameters(), 0.01),
        lambda i: model["loss"](model["net"](x[i]), y, frames[i], torch.tensor([3, 3])),
    )


@case("critical", 0, "*addcdiv_*", says="float16", never="add a|checkpoint", level="L1")
def rmsprop_in_float16():
    model, x = perceptron().half(), [each.half() for each in batches(6, 5)]
    return plain(model, optim.RMSprop(model.parameters(), foreach=False), lambda i: model(x[i]).pow(2).mean() / 50)


@case("critical", 0, says="optimizer's update", never="checkpoint", level="L0", last_good_iteration=None)
def adamw_in_float16_seen_by_modules():
    model, x = perceptron().half(), [each.half() for each in batches(6, 5)]
    return plain(model, optim.AdamW(model.parameters()), lambda i: model(x[i]).pow(2).mean() / 50)


@case("critical", 5, says="optimizer's update.*learning rate", never="float16", last_good_iteration=4)
def schedule_gives_a_nan_rate():
    model, x = perceptron(), batches(6, 5)
    optimizer = optim.SGD(model.parameters(), 0.1, foreach=True)

    def schedule(i):
        optimizer.param_groups[0]["lr"] = float("nan") if i == 5 else 0.1

    return plain(model, optimizer, lambda i: model(x[i]).pow(2).mean(), schedule)


@case("critical", 4, "*addcmul_*", says="optimizer's state", never="reached the weights|absorbed", state="open")
def second_moment_overflows():
    model, x = perceptron(), batches(6, 5)
    optimizer = optim.Adam(model.parameters(), foreach=False)
    return plain(model, optimizer, lambda i: model(x[i]).abs().mean() * (3e24 if i == 4 else 1.5))


def image_model():
    return nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.SiLU(), nn.Flatten(), nn.Linear(12, 4))


@case("critical", 3, says="evaluation is spoilt.*sample 2 of 6", never="the weights", task="tensor", state="open")
def nan_pixel_under_a_scaler_spoils_batch_norm():
    model, x, y = image_model(), batches(6, 1, 3, 3), classes(4, 6)
    x[3][2, 0, 1, 1] = torch.nan
    return scaled(model, optim.AdamW(model.parameters()), lambda i: functional.cross_entropy(model(x[i]), y[i]))


@case("critical", 3, "Module.0.*", says="evaluation is spoilt", never="the weights", level="L0", state="open")
def batch_norm_is_spoilt_and_only_modules_show():
    model, x, y = image_model(), batches(6, 1, 3, 3), classes(4, 6)
    x[3][2] *= 1e6
    optimizer = optim.SGD(model.parameters(), 0.05)
    return scaled(model, optimizer, lambda i: functional.cross_entropy(model(x[i]), y[i]), evaluations=(1, 7))


@case("warning", 0, "*.pow.*|*.sum.*", says="zeros", level="L1", state="open")
def embedding_is_normalised_in_float16():
    model, x = nn.Linear(5, 6).half(), [(each * 900).half() for each in batches(4, 5)]

    def loss_of(i):
        out = model(x[i])
        return (out / out.pow(2).sum(1, keepdim=True).sqrt() - 1).abs().mean()

    return plain(model, optim.SGD(model.parameters(), 0.01), loss_of)


@case("warning", 0, "*norm*", says="zeros", never="skipped", state="open")
def clipping_norm_is_infinite():
    model, x = perceptron(), batches(6, 5)
    return plain(
        model,
        optim.AdamW(model.parameters(), foreach=True),
        lambda i: model(x[i]).abs().mean() * 3e21,
        lambda _: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    )


@case("warning", 5, "*truediv*", says="metric", never="scaler|skipped", recovered_iteration=6)
def precision_of_no_positive_predictions():
    model, x, log = perceptron(), batches(6, 5), []

    def measure(i):
        predicted = (x[i][:, 0] > (9 if i == 5 else -9)).float()
        log.append(((predicted * (x[i][:, 1] > 0)).sum() / predicted.sum()).item())

    return plain(model, optim.Adam(model.parameters(), foreach=True), lambda i: model(x[i]).pow(2).mean(), measure)


@case("warning", 4, "*sub*", says="mask", never="how it is loaded", cause="batch", level="L1")
def missing_depth_is_multiplied_by_its_mask():
    model, x, depth = perceptron(), batches(6, 5), batches(6, 4)
    depth[4][1, 2] = torch.nan

    def loss_of(i):
        valid = depth[i].isfinite().float()
        return ((model(x[i]) - depth[i]).abs() * valid).sum() / valid.sum()

    return plain(model, optim.Adagrad(model.parameters()), loss_of)


@case("critical", 2, "*smooth_l1*", says="sample 3 of 6.*Mask before", cause="batch", task="tensor")
def missing_targets_are_left_to_nanmean():
    model, x, y = perceptron(), batches(6, 5), batches(6, 4)
    y[2][3, 0] = torch.nan
    optimizer = optim.AdamW(model.parameters(), fused=True)
    return plain(model, optimizer, lambda i: functional.smooth_l1_loss(model(x[i]), y[i], reduction="none").nanmean())


@case("critical", 3, "*.log.*", says="Mask before", cause="computed")
def logarithm_is_guarded_by_where_too_late():
    model, x = perceptron(), batches(6, 5)
    weights = [torch.rand(6, 4) * (torch.arange(4) >= (i == 3)) for i in range(10)]

    def loss_of(i):
        share = model(x[i]).sigmoid() * weights[i]
        return -torch.where(share > 0, share.log(), 0.0).mean()

    return plain(model, optim.SGD(model.parameters(), 0.1, momentum=0.9), loss_of)


@case("warning", 3, "*.sqrt.*", kind="persistent_overflow", says="in a row", steps=11, last_good_iteration=2)
def every_gradient_is_nan_from_a_guarded_root():
    model, x = perceptron(), batches(6, 5)

    def loss_of(i):
        out = model(x[i]).float() + (-0.2 if i >= 3 else 9)
        return torch.where(out > 0, out.sqrt(), 0.0).mean()

    return scaled(model, optim.Adam(model.parameters(), foreach=True), loss_of, scale=16384.0)


@case("critical", 2, "*linear.0*", kind="persistent_overflow", says="in a row", steps=14)
def every_loss_is_nan_under_a_scaler():
    model, x = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 4)), batches(6, 5)
    nn.init.normal_(model[0].weight, std=40)
    for each in x[2:]:
        each *= 2000
    return scaled(model, optim.SGD(model.parameters(), 0.01), lambda i: model(x[i]).float().pow(2).mean(), scale=8192.0)


@case("critical", 5, "*acos*", says="-1 and 1", cause="computed", level="L1")
def arcface_angle_beside_missing_attributes():
    model, x, attributes = perceptron(), batches(6, 5), batches(6, 4)
    for each in attributes:
        each[0, 1] = torch.nan

    def loss_of(i):
        out = model(x[i])
        cosine = out.tanh() if i != 5 else (out * 1e4).tanh()
        return cosine.acos().mean() + (out - attributes[i].nan_to_num()).pow(2).mean()

    return plain(model, optim.NAdam(model.parameters(), foreach=True), loss_of)


@case("warning", 4, "*cross_entropy*", says="Every label", recovered_iteration=5)
def second_micro_batch_has_no_labels():
    model, x, y = perceptron(), batches(6, 5), classes(4, 6)
    y[9][:] = -100
    optimizer, total = optim.AdamW(model.parameters()), torch.zeros(())

    def step(i):
        optimizer.zero_grad()
        for part in (2 * i, 2 * i + 1):
            loss = functional.cross_entropy(model(x[part]), y[part]) / 2
            loss.backward()
            total.add_(loss.detach())
        optimizer.step()
        return loss

    return model, step


@case("warning", 4, "*.log.*", never="scaler|the weights", recovered_iteration=5)
def a_nan_loss_is_skipped_by_hand():
    model, x = perceptron(), batches(6, 5)
    optimizer = optim.Adam(model.parameters())

    def step(i):
        optimizer.zero_grad()
        loss = (model(x[i]) + (-9 if i == 4 else 9)).log().mean()
        if torch.isfinite(loss):
            loss.backward()
            optimizer.step()
        return loss

    return model, step


@case("warning", 4, "*cross_entropy*", says="Every label", never="the weights", steps=12)
def three_evaluation_batches_have_no_labels():
    model, x, y = perceptron(), batches(6, 5), classes(4, 6)
    for labels in y[4:7]:
        labels[:] = -100
    optimizer = optim.SGD(model.parameters(), 0.1)
    return scaled(model, optimizer, lambda i: functional.cross_entropy(model(x[i]), y[i]), evaluations=(4, 5, 6))


@case("warning", 3, "*cross_entropy*", says="Every label", ranks=2, rank=1, recovered_iteration=4)
def one_rank_has_no_labels_and_the_logged_loss_is_averaged():
    model, x, y = nn.parallel.DistributedDataParallel(perceptron()), batches(6, 5), classes(4, 6)
    y[3][:] = -100 if torch.distributed.get_rank() else 1
    _, train = plain(model, optim.Adam(model.parameters()), lambda i: functional.cross_entropy(model(x[i]), y[i]))

    def step(i):
        logged = train(i).detach().clone()
        torch.distributed.all_reduce(logged)
        return logged / 2

    return model, step


@case("critical", 3, "*.half.*", says="float16", never="batch already", risk_level="ALL", cause="computed")
def raw_counts_are_cast_to_half():
    model, x = nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 4)).half(), batches(6, 5)
    x[3] *= 1e5
    return plain(model, optim.SGD(model.parameters(), 0.01), lambda i: model(x[i].half()).float().pow(2).mean())


@case("critical", 0, says="initialised", never="checkpoint|earlier", cause="weights", level="L1")
def a_parameter_is_left_empty():
    model, x = perceptron(), batches(6, 5)
    model.register_parameter("shift", nn.Parameter(torch.full((4,), torch.nan)))
    return plain(model, optim.Adam(model.parameters()), lambda i: (model(x[i]) + model.shift).pow(2).mean())
