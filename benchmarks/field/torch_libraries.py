"""PyTorch runs with larger models and longer stories: Transformers, recurrent layers, two faults in one run."""

import torch
from torch import nn, optim
from torch.nn import functional

from benchmarks.field.cases import case
from benchmarks.field.torch_loops import batches, classes, perceptron, plain, scaled


def language_model(name, **more):
    import transformers  # only these few cases pay for it

    size = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    settings = transformers.AutoConfig.for_model(
        name, num_attention_heads=2, attn_implementation="eager", **size, **more
    )
    kind = transformers.AutoModelForMaskedLM if name == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(settings).train()


@case("warning", 3, "*cross_entropy*", says=r"modeling_bert.py.*yours: +torch_libraries.py.*Every label", steps=6)
def bert_has_no_masked_token():
    model, x = language_model("bert"), classes(32, 2, 6)
    labels = [each.masked_fill(torch.arange(6) >= 2 * (i != 3), -100) for i, each in enumerate(x)]
    return plain(model, optim.AdamW(model.parameters()), lambda i: model(x[i], labels=labels[i]).loss)


@case("critical", 2, "*mul*", says="float16.*modeling_qwen2.py", never="batch", steps=5, level="L1")
def qwen_in_float16_overflows_in_its_mlp():
    model, x = language_model("qwen2", num_key_value_heads=1).half(), classes(32, 2, 6)

    def grow(i):
        for weight in model.model.layers[0].mlp.parameters() if i == 1 else ():
            weight.data *= 4000

    return plain(model, optim.SGD(model.parameters(), 1e-4), lambda i: model(x[i], labels=x[i]).loss, grow)


@case(steps=6)
def llama_with_left_padding_under_a_scaler():
    model, x = language_model("llama"), classes(32, 2, 6)
    attended = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    optimizer = optim.AdamW(model.parameters(), fused=True)
    return scaled(model, optimizer, lambda i: model(x[i], attended, labels=x[i]).loss, scale=2.0**21)


@case("critical", 3, says="sample 1 of 3", cause="batch", task="tensor", steps=6)
def a_gap_in_a_series_goes_into_a_gru():
    model, x = nn.Sequential(nn.GRU(5, 4, batch_first=True)), batches(3, 6, 5)
    x[3][1, 4, 2] = torch.nan
    return plain(model, optim.Adam(model.parameters()), lambda i: model(x[i])[0].pow(2).mean())


@case("critical", 4, "*.log.*", says="the weights", last_good_iteration=3)
def gradients_accumulate_over_three_dumped_steps():
    model, x = perceptron(), batches(6, 5)
    optimizer = optim.AdamW(model.parameters(), foreach=True)

    def step(i):
        out = model(x[i])
        loss = ((out + (-9 if i == 4 else 9)).log() * out).mean() / 3
        loss.backward()
        if i % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return model, step


@case("critical", 6, "*.log.*", says="the weights", never="the batch|recovered")
def a_generators_loss_fails_after_the_discriminators():
    model = nn.ModuleDict({"generator": perceptron(5, 5), "critic": perceptron(5, 1)})
    optimizers, x = [optim.Adam(part.parameters(), foreach=False) for part in model.values()], batches(6, 5)

    def step(i):
        fake = model["generator"](x[i])
        optimizers[1].zero_grad()
        (model["critic"](fake.detach()).mean() - model["critic"](x[i + 1]).mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        loss = -(model["critic"](fake) - (200 if i == 6 else 0)).sigmoid().log().mean()
        loss.backward()
        optimizers[0].step()
        return loss

    return model, step


@case("warning", 2, "*.exp.*", says="metric", state="open")
def perplexity_overflows_in_the_log():
    model, x, y, log = perceptron(), batches(6, 5), classes(4, 6), []
    _, train = plain(
        model,
        optim.SGD(model.parameters(), 1e-6),
        lambda i: functional.cross_entropy(model(x[i]) * (2000 if i >= 2 else 1), y[i]),
    )

    def step(i):
        loss = train(i)
        log.append(torch.exp(loss.detach()).item())
        return loss

    return model, step


@case("warning", 0, "*.pow.*", says="zeros", never="skipped|metric", level="L1", state="open")
def a_hand_written_clip_squares_in_float16():
    model, x = nn.Linear(5, 4).half(), [each.half() for each in batches(6, 5)]

    def clip(_):
        norm = sum(weight.grad.pow(2).sum() for weight in model.parameters()).sqrt()
        for weight in model.parameters():
            weight.grad.mul_((1 / norm).clamp(max=1))

    return plain(model, optim.SGD(model.parameters(), 0.1), lambda i: model(x[i]).abs().mean() * 5000, clip)


@case("critical", 4, "*.var.*", says="single value", never="epsilon")
def a_group_of_one_has_no_variance():
    model, x = perceptron(), batches(6, 5)
    optimizer = optim.Adadelta(model.parameters())
    return plain(model, optimizer, lambda i: model(x[i]).view(-1, 1 if i == 4 else 4).var(1).mean())


@case("critical", 0, says="float16", never="checkpoint|add a", last_good_iteration=None)
def a_hand_written_adam_in_float16():
    model, x = perceptron().half(), [each.half() for each in batches(6, 5)]
    moments = {weight: torch.zeros_like(weight) for weight in model.parameters()}

    def step(i):
        model.zero_grad()
        loss = model(x[i]).pow(2).mean() / 50
        loss.backward()
        with torch.no_grad():
            for weight, moment in moments.items():
                moment.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
                weight.sub_(1e-3 * weight.grad / (moment.sqrt() + 1e-8))
        return loss

    return model, step


@case(never="skipped")
def top_k_sampling_sets_logits_to_minus_infinity():
    model, x = perceptron(), batches(6, 5)

    def loss_of(i):
        logits = model(x[i])
        kept = logits.detach().clone()
        if i > 2:
            kept[kept < kept.topk(2).values[:, -1:]] = -torch.inf
        return functional.cross_entropy(logits, torch.multinomial(kept.softmax(1), 1)[:, 0])

    return plain(model, optim.Adam(model.parameters(), foreach=True), loss_of)


@case()
def a_max_pool_over_padding_and_a_stack_of_class_scores():
    model, x, log = perceptron(), batches(3, 4, 5), []

    def loss_of(i):
        pooled = model(x[i]).masked_fill((torch.arange(4) > i % 4)[:, None], -torch.inf).amax(1)
        scores = [x[i][x[i] > limit].mean() for limit in (9, 0, 8 if i > 4 else -1)]
        log.append(torch.stack(scores).nanmean().item())
        return pooled.pow(2).mean()

    return plain(model, optim.Adam(model.parameters()), loss_of)


@case(ranks=2, steps=8)
def one_rank_overflows_and_both_skip():
    model, x = nn.parallel.DistributedDataParallel(perceptron()), batches(6, 5)
    factor = [300 if i == 4 and torch.distributed.get_rank() else 1 for i in range(8)]
    optimizer, scaler = optim.AdamW(model.parameters(), foreach=True), torch.amp.GradScaler("cpu", init_scale=32768.0)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x[i]).float().abs().mean() * factor[i]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss

    return model, step


@case("warning", 5, says="not finite|NaN", never="the batch", level="L0", steps=8)
def a_masked_row_under_a_scaler_is_seen_by_modules():
    model, x = nn.ModuleList([nn.MultiheadAttention(4, 1, batch_first=True)]), batches(2, 3, 4)
    padding = [torch.tensor([[False] * 3, [i == 5, True, True]]) for i in range(8)]
    optimizer = optim.SGD(model.parameters(), 0.01)
    return scaled(model, optimizer, lambda i: model[0](x[i], x[i], x[i], padding[i])[0].float().pow(2).mean())
