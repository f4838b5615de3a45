"""Models with a part that is cut off, dead or running away, and sound ones that look much the same."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from benchmarks.bugs.parts import Net, batch, case, fit, loss_of, main, mlp, steps, update


def three(run):
    return Net(run, first=nn.Linear(16, 16), middle=nn.Linear(16, 16), head=nn.Linear(16, 6))


def only(*layers):
    return torch.optim.Adam([weight for layer in layers for weight in layer.parameters()], 3e-3)


# No gradient


@case("no_gradient", 0, says="first.weight")
def features_detached():
    fit(three(lambda self, x: self.head(self.middle(self.first(x).tanh().detach()))))


@case("no_gradient", 0)
def branch_taken_by_its_data():
    fit(three(lambda self, x: self.head((h := self.first(x)) + self.middle(h).data)))


@case("no_gradient", 0, says="no_grad")
def block_under_no_grad():
    fit(three(lambda self, x: self.head((h := self.first(x)) + torch.no_grad()(self.middle)(h))))


@case("no_gradient", 0)
def loss_term_wrapped_in_a_new_tensor():
    def loss(model):
        x, y = batch()
        hidden = model.first(x)
        return F.cross_entropy(model.head(hidden), y) + torch.tensor(F.mse_loss(model.middle(hidden), x))

    fit(three(None), loss=loss)


@case("no_gradient", 0, says="round")
def rounding_with_no_straight_through():
    fit(three(lambda self, x: self.head(self.middle(torch.round(4 * self.first(x))))))


@case()
def rounding_with_straight_through():
    fit(three(lambda self, x: self.head(self.middle((h := self.first(x)) + (h.round() - h).detach()))))


class Lora(nn.Module):
    def __init__(self, zeros):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, False), nn.Linear(2, 16, False)
        for layer in [self.up, self.down][:zeros]:
            nn.init.zeros_(layer.weight)

    def forward(self, x):
        return F.relu(self.base(x) + self.up(self.down(x)))


def lora(zeros=1, reentrant=False):
    def run(self, x):
        return self.head(checkpoint(self.block, x, use_reentrant=reentrant))

    optimizer = only(model := Net(run, block=Lora(zeros), head=nn.Linear(16, 6)))
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 1000)
    fit(model, 12, optimizer, after=lambda _: warm_up.step())


@case("no_gradient", 0, says="use_reentrant=False")
def adapters_in_a_reentrant_checkpoint():
    lora(reentrant=True)


@case("no_gradient", 0, says="at random")
def both_adapters_start_at_zero():
    lora(zeros=2)


@case()
def adapters_with_a_zero_start():
    lora()


@case()
def frozen_layer():
    model = mlp()
    model[0].requires_grad_(False)
    fit(model)


@case()
def encoder_under_no_grad_outside_the_optimizer():
    model = three(lambda self, x: self.head(self.middle(torch.no_grad()(self.first)(x))))
    fit(model, 12, only(model.middle, model.head))


@case()
def pooler_that_nothing_uses():
    body = Net(
        lambda self, x: (h := self.layer(x), self.pool(h).tanh()), layer=nn.Linear(16, 16), pool=nn.Linear(16, 16)
    )
    body.spare = nn.Parameter(torch.randn(16))
    fit(Net(lambda self, x: self.head(self.body(x)[0]), body=body, head=nn.Linear(16, 6)))


def experts(skips_idle):
    def run(self, x):
        weights, chosen = (self.router(x) - torch.tensor([0, 0, 50])).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(chosen == number)
            if len(own) or not skips_idle:
                mixed = mixed.index_add(0, own, expert(x[own]) * weights[own, None])
        return self.head(mixed)

    blocks = [nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(3)]
    fit(Net(run, router=nn.Linear(16, 3), experts=nn.ModuleList(blocks), head=nn.Linear(16, 6)))


@case()
def idle_expert_that_is_skipped():
    experts(True)


@case(dump=False)
def idle_expert_that_gets_no_tokens():
    experts(False)


@case()
def teacher_inside_the_model():
    def loss(model):
        x, y = batch()
        with torch.no_grad():
            soft = model.teacher(x).softmax(-1)
        logits = model.student(x)
        return F.kl_div(logits.log_softmax(-1), soft, reduction="batchmean") + F.cross_entropy(logits, y)

    fit(Net(None, student=mlp(), teacher=mlp(nn.Dropout(0.1)).eval()), loss=loss)


@case()
def target_network():
    def loss(model):
        (x, action), (later, _) = batch(), batch()
        target = x[:, 0] + 0.9 * model.target(later).max(1).values.detach()
        return F.smooth_l1_loss(model.online(x).gather(1, action[:, None])[:, 0], target)

    fit(Net(None, online=mlp(), target=mlp()), loss=loss)


@case()
def encoder_held_back_for_the_first_steps():
    model = three(lambda self, x: self.head(self.middle(self.first(x).detach() if self.held else self.first(x))))
    model.held = True
    fit(model, 14, after=lambda step: setattr(model, "held", step < 9))


# Dead from the start


def killed(layer):
    nn.init.constant_(layer.bias, -30)
    return layer


@case("dead_activation", 0, says="initialised")
def dead_functional_relu_beside_its_own_mean():
    def run(self, x):
        hidden = F.relu(self.middle(self.first(x)))
        self.activity = hidden.mean()
        return self.head(hidden)

    model = three(run)
    killed(model.middle)
    fit(model)


@case("dead_activation", 5)
def relu_that_dies_beside_its_own_mean():
    def run(self, x):
        hidden = self.act(self.middle(self.first(x)))
        self.activity = hidden.mean()
        return self.head(hidden) + self.activity

    model = three(run)
    model.act = nn.ReLU()
    fit(model, after=lambda step: step == 4 and killed(model.middle))


@case("dead_activation", 0)
def weights_that_all_start_at_zero():
    model = mlp()
    for weight in model.parameters():
        nn.init.zeros_(weight)
    fit(model)


@case("dead_activation", 0)
def dead_convolution():
    layers = [nn.Unflatten(1, (1, 4, 4)), killed(nn.Conv2d(1, 4, 3)), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 6)]
    fit(nn.Sequential(*layers))


@case("dead_activation", 0)
def dead_gelu():
    fit(nn.Sequential(killed(nn.Linear(16, 16)), nn.GELU(), nn.Linear(16, 6)))


@case()
def penalty_that_is_always_met():
    def run(self, x):
        hidden = self.first(x)
        self.excess = (0.1 * F.relu(self.middle(hidden).abs() - 50)).mean()
        return self.head(hidden)

    fit(three(run), loss=lambda model: loss_of(model) + model.excess)


@case()
def narrow_gate_that_starts_dead():
    gate = nn.Sequential(killed(nn.Linear(16, 2)), nn.ReLU(), nn.Linear(2, 16), nn.Sigmoid())
    fit(Net(lambda self, x: self.head(x * self.gate(x)), gate=gate, head=nn.Linear(16, 6)))


@case()
def zero_start_before_a_smooth_rectifier():
    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 6))
    for weight in model[0].parameters():
        nn.init.zeros_(weight)
    fit(model)


# Growth


class Head(nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(4, 8, False) for _ in range(3))
        self.out, self.fused = nn.Linear(32, 6), fused

    def forward(self, x):
        query, key, value = (layer(x.view(-1, 4, 4)) for layer in (self.query, self.key, self.value))
        with torch.no_grad():
            self.largest = (query @ key.mT).max() / 8**0.5
        if self.fused:
            return self.out(F.scaled_dot_product_attention(query, key, value).flatten(1))
        return self.out((F.softmax(query @ key.mT / 8**0.5, -1) @ value).flatten(1))


def swelling(model, layers, factor, first, count):
    """The growth stops before the largest logit of a whole batch has reached 1,000."""
    optimizer = only(model)
    for step in steps(model, count):
        update(optimizer, loss_of(model))
        for layer in layers if step >= first else ():
            layer.weight.data *= factor
        if getattr(model, "largest", 0) * factor**2 > 1000:
            layers = []


@case("growth", 6, says="attention logits")
def logits_of_a_head_written_by_hand():
    swelling(model := Head(False), [model.query, model.key], 1.1, 5, 40)


@case("growth", 6, says="attention logits")
def logits_inside_a_fused_kernel():
    swelling(model := Head(True), [model.query, model.key], 1.1, 5, 40)


@case("growth", 150, dump=False)
def logits_that_run_away_late():
    swelling(model := Head(True), [model.query, model.key], 1.1, 149, 180)


@case("growth", 6, says="output of")
def activations_before_a_norm():
    swelling(model := mlp(nn.LayerNorm(24)), [model[0]], 1.4, 5, 34)


@case()
def logits_that_are_large_from_the_start():
    model = Head(False)
    model.query.weight.data *= 400
    fit(model, 30)


@case(dump=False)
def regression_to_prices():
    def loss(model):
        x, y = batch()
        return F.mse_loss(model(x)[:, 0], 1e5 * (1 + y))

    fit(model := mlp(), 600, torch.optim.Adam(model.parameters(), 0.05), loss)


if __name__ == "__main__":
    main(globals())
