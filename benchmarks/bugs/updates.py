"""Plain loops that get `zero_grad`, the update, the mode or the resume wrong, and sound ones that look alike."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from benchmarks.bugs.parts import Net, batch, case, fit, launch, loss_of, main, mlp, steps, update


def adam(model, rate=3e-3, **options):
    return torch.optim.Adam(model.parameters(), rate, **options)


# zero_grad


@case("stale_gradient", 1, says="zero_grad")
def no_zero_grad():
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.01, momentum=0.9)
    for _ in steps(model, 8):
        loss_of(model).backward()
        optimizer.step()


@case("stale_gradient", 1)
def no_zero_grad_with_clipping_and_accumulation():
    optimizer = adam(model := mlp())
    for _ in steps(model, 8):
        for _ in range(3):
            (loss_of(model) / 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()


@case("stale_gradient", 1)
def no_zero_grad_under_a_scaler():
    optimizer, scaler = adam(model := mlp()), torch.amp.GradScaler("cpu", init_scale=4)
    for _ in steps(model, 8):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@case("stale_gradient", 1)
def zero_grad_only_every_fourth_update():
    optimizer = adam(model := mlp())
    for step in steps(model, 14):
        loss_of(model).backward()
        optimizer.step()
        if step % 4 == 3:
            optimizer.zero_grad()


@case("stale_gradient", 1)
def update_by_hand_with_no_zeroing():
    model = mlp()
    for _ in steps(model, 8):
        loss_of(model).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad


def gan(count=12, critics=1, clears_generator=True, after=lambda step, generator: None):
    generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 16))
    critic = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
    for_generator, for_critic = adam(generator, 1e-3), adam(critic, 1e-3)
    for step in steps([generator, critic], count):
        fake = generator(torch.randn(32, 4))
        update(for_critic, F.softplus(-critic(batch()[0])).mean() + F.softplus(critic(fake.detach())).mean())
        if step % critics == critics - 1:
            if clears_generator:
                for_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
        after(step, generator)


@case("stale_gradient", 1, dump=False)
def gan_that_never_clears_its_generator():
    gan(clears_generator=False)


@case()
def sound_gan():
    gan()


@case()
def gan_with_five_critic_steps():
    gan(16, critics=5)


@case()
def accumulation_of_twelve():
    optimizer = adam(model := mlp())
    for step in steps(model, 40):
        (loss_of(model, 2) / 12).backward()
        if step % 12 == 11:
            optimizer.step()
            optimizer.zero_grad()


@case()
def gradients_zeroed_in_place_by_hand():
    optimizer = adam(model := mlp())
    for _ in steps(model, 12):
        loss_of(model).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.zero_()


@case()
def second_optimizer_takes_both_losses():
    model = mlp()
    head, body = adam(model[-1]), adam(model[:-1])
    for _ in steps(model, 12):
        model.zero_grad()
        loss_of(model).backward()
        head.step()
        loss_of(model).backward()
        body.step()


@case()
def two_views_and_a_penalty_that_ramps_up():
    optimizer = adam(model := mlp())
    for step in steps(model, 12):
        penalty = sum(weight.square().sum() for weight in model.parameters())
        update(optimizer, loss_of(model) + loss_of(model) + 1e-3 * step * penalty)


# The update


@case("no_update", 0, says="optimizer.step()")
def step_without_parentheses():
    optimizer = adam(model := mlp())
    for _ in steps(model, 10):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step  # noqa: B018


@case("no_update", 0, dump=False)
def neither_step_nor_zero_grad():
    optimizer = adam(model := mlp())  # noqa: F841
    for _ in steps(model, 4100):  # nothing ends an iteration sooner
        loss_of(model).backward()


@case("no_update", 0)
def optimizer_older_than_the_model():
    optimizer = adam(model := mlp())
    model = copy.deepcopy(model)
    for _ in steps(model, 12):
        model.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def scheduled(schedule, count):
    optimizer = adam(model := mlp())
    scheduler = schedule(optimizer)
    fit(model, count, optimizer, after=lambda _: scheduler.step())


@case("no_update", 10, says="scheduler")
def schedule_counts_epochs():
    scheduled(lambda optimizer: LambdaLR(optimizer, lambda step: max(0, 1 - step / 10)), 19)


@case("no_update", 0)
def warm_up_that_is_never_stepped():
    LambdaLR(optimizer := adam(model := mlp()), lambda step: min(1, step / 100))
    fit(model, 10, optimizer)


@case()
def long_warm_up():
    scheduled(lambda optimizer: LambdaLR(optimizer, lambda step: step / 100_000), 14)


@case()
def schedule_that_ends_five_steps_early():
    scheduled(lambda optimizer: LambdaLR(optimizer, lambda step: max(0, 1 - step / 20)), 25)


@case()
def cosine_that_touches_zero():
    scheduled(lambda optimizer: CosineAnnealingLR(optimizer, 8), 26)


@case()
def backbone_at_a_rate_of_zero():
    model = mlp()
    groups = [{"params": model[:-1].parameters(), "lr": 0}, {"params": model[-1].parameters()}]
    fit(model, 12, torch.optim.SGD(groups, 0.1))


@case()
def gradients_measured_before_training():
    optimizer = adam(model := mlp())
    for step in steps(model, 36):
        if step < 30:
            model.zero_grad()
            loss_of(model).backward()
        else:
            update(optimizer, loss_of(model))


@case(dump=False)
def saliency_maps_with_no_optimizer():
    model = mlp()
    for _ in range(30):
        model.zero_grad()
        loss_of(model).backward()


# The mode


def validate(model, back=False):
    model.eval()
    with torch.no_grad():
        loss_of(model)
    if back:
        model.train()


@case("eval_mode", 5, says="model.train()")
def left_in_eval_mode():
    model = mlp(nn.Dropout(0.2))
    fit(model, 12, after=lambda step: step == 4 and validate(model))


@case("eval_mode", 15, dump=False)
def train_is_called_only_once_an_epoch():
    model = mlp(nn.BatchNorm1d(24))
    fit(model, 80, after=lambda step: model.train() if step % 25 == 24 else step % 25 == 14 and validate(model))


@case("eval_mode", 5)
def left_in_eval_mode_with_functional_dropout():
    def run(self, x):
        return self.head(F.dropout(F.relu(self.body(x)), 0.3, self.training))

    model = Net(run, body=nn.Linear(16, 16), head=nn.Linear(16, 6))
    fit(model, 12, after=lambda step: step == 4 and validate(model))


@case("eval_mode", 5)
def validation_without_no_grad_or_train():
    model = mlp(nn.Dropout(0.2))
    fit(model, 12, after=lambda step: step == 4 and loss_of(model.eval()))


@case("eval_mode", 5, dump=False)
def generator_left_in_eval_mode_by_sampling():
    gan(after=lambda step, generator: step == 4 and torch.no_grad()(generator.eval())(torch.randn(4, 4)))


@case()
def validation_after_every_step():
    model = mlp(nn.Dropout(0.2))
    fit(model, 12, after=lambda _: (loss_of(model.eval()), model.train()))


@case()
def batch_norm_frozen_after_a_validation():
    model = mlp(nn.BatchNorm1d(24), nn.Dropout(0.1))
    fit(model, 16, after=lambda step: step % 5 == 4 and (validate(model, back=True), model[1].eval()))


@case()
def always_in_eval_mode():
    model = mlp(nn.Dropout(0.2)).eval()
    fit(model, 12, after=lambda step: step % 4 == 0 and validate(model))


@case()
def eval_mode_that_changes_nothing():
    model = mlp()
    fit(model, 12, after=lambda step: step == 4 and validate(model))


# The resume


def resumed(loads, rate=0.05, stop=40, build=adam, spread=1.5, schedule=lambda step: max(0.02, 1 - step / 40)):
    optimizer = build(model := mlp(), rate)
    parts = {"model": model, "optimizer": optimizer, "scheduler": (scheduler := LambdaLR(optimizer, schedule))}
    for name in loads if launch() else ():
        parts[name].load_state_dict(torch.load("last.pt")[name])
    torch.manual_seed(launch())
    for step in steps(model, 12 if launch() else stop):
        update(optimizer, loss_of(model, 256, spread if launch() else 1.5))
        scheduler.step()
        if step == 39:
            torch.save({name: each.state_dict() for name, each in parts.items()}, "last.pt")


@case("lost_state", 0, says="state_dict()", launches=2)
def resume_with_the_weights_alone():
    resumed(["model"], 0.1)


@case("lost_state", 0, launches=2, dump=False)
def resume_with_the_weights_of_an_earlier_step():
    resumed(["model"], 0.1, stop=70)


@case("lost_state", 40, says="scheduler's", launches=2, dump=False)
def resume_without_the_scheduler():
    """The first launch stands for the end of a long schedule."""
    resumed(["model", "optimizer"], 0.3, schedule=lambda step: 1 if launch() else 0.03)


@case(launches=2)
def resume_with_everything():
    resumed(["model", "optimizer", "scheduler"], 0.1)


@case(launches=2)
def new_optimizer_at_a_low_rate():
    resumed(["model"], 0.002 if launch() else 0.05)


@case(launches=2)
def fine_tuning_on_harder_data():
    resumed(["model"], 0.002 if launch() else 0.05, spread=3)


@case(launches=2)
def start_from_scratch_in_the_same_folder():
    resumed([])


if __name__ == "__main__":
    main(globals())
