"""The PyTorch pairs: `python -m benchmarks.pairs.torch_pairs FOLDER [NAME...]`.

The group `tuning` was at hand while the rules were written, and `held out` was first compared once they were complete.
`rounding` is every model under every harmless change, and set the tolerances.
"""

import contextlib
import itertools
from functools import partial

import torch
from torch import bfloat16, float16, float64, nn

from benchmarks.pairs.torch_models import (
    Block,
    Cnn,
    Contrastive,
    Encoder,
    Gpt,
    HalvedLinear,
    Library,
    ManualNorm,
    Mlp,
    Recurrent,
    Refactored,
)
from benchmarks.pairs.torch_training import adamw, sgd, train
from benchmarks.pairs.truth import make, pair

tuning, held_out = partial(pair, "tuning"), partial(pair, "held out")
MIX, MODULES, OPERATORS, TENSORS = "statistics:mix", "statistics:L0", "statistics:L1", "tensor:mix"
TRACED, PLAIN = "capture:0-3", "capture:"
BF16 = {"autocast": bfloat16}


def on(source, model, **settings):
    return {"source": source, "model": model, **settings}


def model(kind, **settings):
    return {"model": partial(kind, **settings)}


def setting(path, **values):
    return {"change": lambda model: vars(model.get_submodule(path)).update(values)}


def rewritten(name, function):
    def change(model):
        weight = model.get_parameter(name)
        weight.data = function(weight.data).contiguous()

    return {"change": change}


def shuffled(batch, step, rank):
    order = torch.randperm(len(batch[0]), generator=torch.Generator().manual_seed(1))
    return [each[order] for each in batch]


def from_step(first, change, on_rank=None):
    def batch(batch, step, rank):
        return change(*batch) if step >= first and on_rank in (None, rank) else batch

    return {"batch": batch}


def warm_up(steps, ahead=0):
    return lambda step: min(1.0, (step + 1 + ahead) / steps)


def untie(model):
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())


def freeze_statistics(model):
    model.block[1].eval()


def adam_with_l2(weights):
    return torch.optim.Adam(weights, 3e-3, weight_decay=0.01)


def compiled(model):
    return torch.compile(model, backend="aot_eager")


def result_of(path, function, since=0):
    """The module's result is changed from one of its calls on."""

    def change(model):
        module, calls = model.get_submodule(path), itertools.count()
        forward = module.forward
        module.forward = lambda *inputs: function(forward(*inputs)) if next(calls) >= since else forward(*inputs)

    return {"change": change}


def replaced(path, make):
    return {"change": lambda model: model.set_submodule(path, make(model.get_submodule(path)))}


def trained(steps):
    """Trained weights have large logits and small losses, which enlarge rounding."""
    return {"resume_at": steps, "steps": steps + 3}


def frozen(path):
    def change(model):
        model.get_submodule(path).requires_grad_(False)

    return {"change": change}


def one_element(weight):
    weight.view(-1)[7] += 1e-3
    return weight


def one_more_block(model):
    model.blocks.append(Block())


def in_halves(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.__class__ = HalvedLinear


def with_rate(first, rate):
    def make(weights):
        weights = list(weights)
        return torch.optim.AdamW([{"params": weights[:first]}, {"params": weights[first:], "lr": rate}], 3e-3)

    return {"optimizer": make}


DOWN = "lm.model.layers.1.mlp.down_proj.weight"
LLAMA_NORM = "lm.model.layers.1.post_attention_layernorm"
RESUMED = {"resume_at": 3}

PAIRS = {
    # Equal but for rounding.
    "same_job_twice": tuning(on(MIX, Library), {}),
    "llama_autocast": tuning(on(TENSORS, Library), BF16),
    "attention_unfused": tuning(on(TENSORS, Gpt), model(Gpt, fused=False)),
    "refactored": tuning(on(MIX, Cnn, optimizer=sgd()), {"change": Refactored}),
    "refactored_operators": tuning(on(OPERATORS, Cnn), {"change": Refactored}),
    "accumulation": tuning(on(TRACED, Gpt, steps=6), {"micro_batches": 2}),
    "accumulation_dumped": tuning(on(MIX, Mlp), {"micro_batches": 4}),
    "float16_with_scaler": tuning(on(MIX, Gpt), {"autocast": float16, "scaler": True}),
    "checkpointing": tuning(on(MIX, Gpt), model(Gpt, checkpointed=True)),
    "resumed": tuning(on(MIX, Mlp, steps=6), RESUMED),
    "fused_optimizer": tuning(on(MIX, Mlp, steps=5), {"optimizer": adamw(fused=True)}),
    "two_ranks_for_one": tuning(on(TRACED, Mlp, steps=6), {"ranks": 2}),
    "long_autocast": tuning(on(PLAIN, Gpt, steps=300, clip=1.0), BF16),
    "logs_autocast": tuning(on("log", Gpt, steps=300, clip=1.0), BF16),
    "sums_in_halves": tuning(on(TENSORS, Library), {"change": in_halves}),
    "sums_in_halves_wide": tuning(on(MIX, partial(Mlp, width=1024), size=256), {"change": in_halves}),
    "sums_in_halves_long": tuning(on(PLAIN, Cnn, steps=300), {"change": in_halves}),
    "norm_written_out": tuning(on(MIX, Gpt), replaced("blocks.0.ln2", ManualNorm)),
    "norm_written_out_operators": tuning(on(OPERATORS, Gpt), replaced("blocks.0.ln2", ManualNorm)),
    "norm_written_out_traced": tuning(on(TRACED, Gpt), replaced("blocks.0.ln2", ManualNorm)),
    "trained_autocast": tuning(on(MIX, Gpt, **trained(400)), {"autocast_after_resume": bfloat16}),
    "trained_autocast_modules": tuning(on("tensor:L0", Library, **trained(300)), {"autocast_after_resume": bfloat16}),
    "trained_autocast_cnn": tuning(on(TRACED, Cnn, **trained(300)), {"autocast_after_resume": bfloat16}),
    "fast_autocast": tuning(on(MODULES, Gpt, steps=30, optimizer=adamw(lr=3e-2)), BF16),
    "fast_autocast_plain": tuning(on(PLAIN, Cnn, steps=400, optimizer=adamw(lr=3e-2)), BF16),
    "logs_fast_autocast": tuning(on("log", Gpt, steps=400, clip=1.0, optimizer=adamw(lr=3e-2)), BF16),
    "logs_resumed": tuning(on("log", Mlp, steps=80), {"resume_at": 30}),
    "foreach_optimizer": tuning(on(MIX, Mlp, clip=1.0), {"optimizer": adamw(foreach=True)}),
    "dump_against_capture": tuning(on(MIX, Gpt), {"source": TRACED}),
    "modules_against_mix": tuning(on(MIX, Gpt), BF16 | {"source": MODULES}),
    "tensors_against_statistics": tuning(on(TENSORS, Cnn), {"source": MIX}),
    "plain_against_traced": tuning(on(TRACED, Gpt, steps=6), {"source": PLAIN}),
    "log_against_capture": tuning(on("log", Gpt, steps=40), BF16 | {"source": PLAIN}),
    "sparse_steps_autocast": tuning(on(MODULES, Gpt, steps=31, dumped=(0, 10, 30)), BF16),
    # Real differences.
    "weight_slightly_scaled": tuning(on(MIX, Mlp), rewritten("fc2.weight", lambda w: w * 1.0001), "weights", 0, "fc2"),
    "one_element": tuning(on(TENSORS, Library), rewritten(DOWN, one_element), "weights", 0, "1.mlp.down_proj"),
    "weight_scaled_operators": tuning(on(OPERATORS, Library), rewritten(DOWN, lambda w: w * 1.01), "weights", 0),
    "result_scaled_autocast": tuning(
        on(MIX, Gpt), BF16 | result_of("blocks.1.mlp.0", lambda y: y * 1.05), "computed", 0, r"blocks\.1\.mlp\.0"
    ),
    "result_scaled_autocast_tensors": tuning(
        on("tensor:L0", Gpt), BF16 | result_of("blocks.1.mlp.0", lambda y: y * 1.03), "computed", 0, r"1\.mlp\.0"
    ),
    "result_scaled_later": tuning(
        on(MIX, Gpt), result_of("blocks.0.ln2", lambda y: y * 1.001, since=2), "computed", 2, "blocks.0.ln2"
    ),
    "result_scaled_later_autocast": tuning(
        on(TRACED, Gpt), BF16 | result_of("blocks.0.ln2", lambda y: y * 1.2, since=2), "computed", 2, "blocks.0.ln2"
    ),
    "other_activation": tuning(on(MIX, Mlp), replaced("act", lambda _: nn.SiLU()), "computed", 0, "act"),
    "other_activation_operators": tuning(
        on(OPERATORS, Mlp), replaced("act", lambda _: nn.ReLU()), "computed", 0, "elu"
    ),
    "other_activation_plain": tuning(
        on(PLAIN, Mlp, steps=8), replaced("act", lambda _: nn.ReLU()), "computed", 0, "act"
    ),
    "epsilon_written_out": tuning(
        on(MIX, Library), replaced(LLAMA_NORM, partial(ManualNorm, centred=False)), "computed", 0, "1.post_att"
    ),
    "epsilon_under_autocast": tuning(on(TRACED, Mlp), BF16 | setting("norm", eps=1e-3), "computed", 0, "norm"),
    "epsilon_across_sources": tuning(
        on(MIX, Gpt), setting("blocks.1.ln2", eps=1e-2) | {"source": TRACED}, "computed", 0, "blocks.1.ln2"
    ),
    "layer_frozen": tuning(on(TRACED, Mlp), frozen("fc2"), "computed|update", 0, "fc2"),
    "layer_frozen_autocast": tuning(on(MODULES, Mlp), BF16 | frozen("fc2"), "computed|update", 0, "fc2"),
    "one_more_layer": tuning(on(MIX, Gpt), {"change": one_more_block}, "computed", 0, "blocks.2|ln"),
    "wider": tuning(on(MODULES, Mlp), model(Mlp, width=48), "weights", 0, "fc1"),
    "larger_batch": tuning(on(MIX, Mlp), {"size": 16}, "batch", 0),
    "rate_of_one_step": tuning(on(MIX, Mlp, steps=1), {"optimizer": adamw(lr=2e-3)}, "update", 0),
    "rate_of_head_autocast": tuning(on(TRACED, Mlp), BF16 | with_rate(6, 3e-2), "update", 0, "head"),
    "rate_higher_autocast": tuning(on(MIX, Gpt), BF16 | {"optimizer": adamw(lr=4e-3)}, "update", 0),
    "momentum_autocast": tuning(
        on(MODULES, Gpt, steps=4, optimizer=sgd()), BF16 | {"optimizer": sgd(momentum=0.0)}, "update", 1
    ),
    "betas": tuning(on(MODULES, Mlp, steps=4), {"optimizer": adamw(betas=(0.9, 0.95))}, "update", 1),
    "gradient_halved": tuning(
        on(MIX, Mlp), result_of("act", lambda y: y / 2 + y.detach() / 2), "computed", 0, "act|norm|fc1"
    ),
    "overflow_in_float16": tuning(
        on(MIX, Mlp, **rewritten("fc2.weight", lambda w: w * 2e5)), {"autocast": float16}, "computed", 0, "fc2"
    ),
    "batch_changes_autocast": tuning(
        on(MODULES, Mlp, steps=6), BF16 | from_step(4, lambda x, y: (x * 1.1, y)), "batch", 4
    ),
    "logs_dropout": tuning(on("log", Mlp, steps=200, size=64), model(Mlp, dropout=0.5), ".*", list(range(60))),
    "logs_small_slip": tuning(on("log", Gpt, steps=120), result_of("ln", lambda y: y * 0.9, since=70), ".*", 70),
    "norm_epsilon": tuning(on(MIX, Library), setting(LLAMA_NORM, variance_epsilon=1e-5), "computed", 0, "1.post_att"),
    "layer_norm_epsilon": tuning(on(MODULES, Gpt), setting("blocks.1.ln2", eps=1e-6), "computed", 0, "blocks.1.ln2"),
    "weight_scaled": tuning(on(MIX, Library), rewritten(DOWN, lambda w: w * 1.05), "weights", 0, "1.mlp.down_proj"),
    "weight_scaled_autocast": tuning(
        on(TENSORS, Library), BF16 | rewritten(DOWN, lambda w: w * 1.05), "weights", 0, "1.mlp.down_proj"
    ),
    "weight_transposed": tuning(on(TENSORS, Mlp), rewritten("fc2.weight", torch.t), "weights", 0, "fc2"),
    "gelu_approximated": tuning(on(MODULES, Mlp), model(Mlp, gelu="tanh"), "computed", 0, "act"),
    "attention_unscaled_autocast": tuning(
        on(TRACED, Gpt), BF16 | model(Gpt, last={"scaled": False}), "computed", 0, "blocks.1.attn"
    ),
    "heads_mixed_up": tuning(
        on(TENSORS, Gpt), model(Gpt, fused=False, last={"mixes_heads": True}), "computed", 0, "blocks.1.attn"
    ),
    "dropout_left_on": tuning(on(TRACED, Mlp), model(Mlp, dropout=0.1), "computed", 0, "drop"),
    "branch_detached": tuning(on(MIX, Mlp), model(Mlp, detach=True), "computed", 0, "fc2|tanh|detach"),
    "batch_norm_momentum": tuning(on(TRACED, Cnn), model(Cnn, momentum=0.9), "computed", 0, r"stem\.1"),
    "rate_doubled": tuning(on(MODULES, Gpt), {"optimizer": adamw(lr=6e-3)}, "update", 0),
    "rate_doubled_autocast": tuning(on(MODULES, Gpt), BF16 | {"optimizer": adamw(lr=6e-3)}, "update", 0),
    "weight_decay_default": tuning(on(MIX, Mlp), {"optimizer": adamw(weight_decay=0.0)}, "update", 0),
    "adam_for_adamw": tuning(on(PLAIN, Gpt, steps=12), {"optimizer": adam_with_l2}, "update", 0),
    "schedule_one_ahead": tuning(on(PLAIN, Mlp, steps=12, rate=warm_up(8)), {"rate": warm_up(8, 1)}, "update", 0),
    "no_zero_grad": tuning(on(PLAIN, Mlp, steps=12), {"zeroes": False}, "update|computed", 1),
    "resumed_without_optimizer": tuning(
        on(MIX, Mlp, steps=6), RESUMED | {"restores": ("model", "schedule", "data")}, "update", 3
    ),
    "accumulation_undivided": tuning(
        on(TRACED, Mlp, micro_batches=2, optimizer=sgd()), {"divides": False}, "computed", 0, "div|loss|entropy"
    ),
    "accumulation_mean_of_means": tuning(
        on(TRACED, partial(Gpt, padded=True)), {"micro_batches": 2}, "computed", 0, "loss|entropy"
    ),
    "other_tokens": tuning(on(MIX, Library), from_step(1, lambda x, y: (x.flip(1), y.flip(1))), "batch", 1),
    "one_rank_unnormalised": tuning(
        on(MIX, Mlp, ranks=2), from_step(2, lambda x, y: (x * 1.5, y), on_rank=1), "batch", 2
    ),
    "data_changes_late": tuning(on(PLAIN, Mlp, steps=200), from_step(150, lambda x, y: (x, y.roll(1))), "batch", 150),
    "logs_labels_slip": tuning(
        on("log", Mlp, steps=300, size=32), BF16 | from_step(200, lambda x, y: (x, y.roll(1))), ".*", 200
    ),
    # Held out: equal but for rounding.
    "bert_autocast": held_out(on(TRACED, partial(Library, "Bert", padded=True), steps=8), BF16),
    "library_attention_eager": held_out(
        on(MIX, partial(Library, "Qwen2", padded=True)), {"model": partial(Library, "Qwen2", True, "eager")}
    ),
    "channels_last": held_out(on(TENSORS, Cnn), {"change": lambda m: m.to(memory_format=torch.channels_last)}),
    "compiled": held_out(on(PLAIN, Gpt, steps=20), {"change": compiled}),
    "wrapped_for_two_ranks": held_out(on(MODULES, Gpt, optimizer=sgd()), {"ranks": 2}),
    "resumed_autocast": held_out(on(OPERATORS, Encoder, steps=6, **BF16), RESUMED),
    "logs_accumulation": held_out(on("log", Encoder, steps=200, clip=1.0), {"micro_batches": 2}),
    # Held out: real differences.
    "rope_base": held_out(
        on(MIX, Library), model(Library, rope_parameters={"rope_theta": 5e5}), "computed|weights", 0, "rotary"
    ),
    "label_smoothing": held_out(on(OPERATORS, Mlp), model(Mlp, smoothing=0.1), "computed", 0, "cross_entropy"),
    "batch_norm_in_eval": held_out(on(MIX, Cnn), {"change": freeze_statistics}, "computed", 0, r"block\.1"),
    "align_corners": held_out(on(TENSORS, Cnn), model(Cnn, corners=True), "computed", 0, "up|interpolate"),
    "causal_mask_lost_autocast": held_out(
        on(MIX, Gpt), BF16 | model(Gpt, last={"causal": False}), "computed", 0, "blocks.1.attn"
    ),
    "gpt2_activation": held_out(
        on(TRACED, partial(Library, "GPT2")),
        {"model": partial(Library, "GPT2", activation_function="quick_gelu")},
        "computed",
        0,
        r"h\.0\.mlp\.act",
    ),
    "weights_untied": held_out(on(TRACED, partial(Gpt, tied=True)), {"change": untie}, ".*", 0, "head|tokens"),
    "adam_epsilon": held_out(on(MODULES, Gpt), {"optimizer": adamw(eps=1e-6)}, "update", 0),
    "clip_limit": held_out(on(MIX, Mlp, clip=1.0, optimizer=sgd()), {"clip": 0.5}, "update", 0),
    "resumed_schedule_restarts": held_out(
        on(MODULES, Mlp, steps=6, rate=warm_up(8)), RESUMED | {"restores": ("model", "optimizer", "data")}, "update", 3
    ),
    "resumed_data_restarts": held_out(
        on(MIX, Mlp, steps=6), RESUMED | {"restores": ("model", "optimizer", "schedule")}, "batch", 3
    ),
    "channels_swapped": held_out(on(TENSORS, Cnn), from_step(0, lambda x, y: (x.flip(1), y)), "batch", 0),
    "other_seed": held_out(on(PLAIN, Encoder, steps=20), {"seed": 1}, "weights|batch", 0),
    "logs_rate_drops": held_out(
        on("log", Gpt, steps=200), {"rate": lambda step: 1.0 if step < 120 else 0.1}, "update", 120
    ),
}

MODELS = {
    "mlp": Mlp,
    "cnn": Cnn,
    "gpt": partial(Gpt, layers=6, fused=False),
    "llama": partial(Library, padded=True),
    "gpt2": partial(Library, "GPT2"),
    "experts": partial(Library, "Mixtral"),
    "lstm": Recurrent,
    "encoder": Encoder,
    "towers": Contrastive,
}
HARMLESS = {
    "autocast": BF16,
    "bfloat16": {"dtype": bfloat16, "optimizer": sgd()},
    "float16": {"autocast": float16, "scaler": True},
    "float64": {"dtype": float64},
    "shuffled": {"batch": shuffled},
}
NO_KERNEL = {("lstm", "float16"), ("lstm", "autocast"), ("experts", "float64")}
"""What PyTorch cannot compute on every CPU."""
SOURCES = {"mix": MIX, "modules": MODULES, "tensors": "tensor:L1", "capture": "capture:0-2,20"}

for row, (name, kind) in enumerate(MODELS.items()):
    for column, (change, other) in enumerate(HARMLESS.items()):
        # Each meets two of the sources, and which they are rotates.
        for short, source in [*SOURCES.items()][(row + column) % 2 :: 2]:
            both = on(source, kind, steps=40 if short == "capture" else 4, clip=1.0)
            if (name, change) not in NO_KERNEL:
                PAIRS[f"{name}_{change}_{short}"] = pair(
                    "rounding", both | {"optimizer": other.get("optimizer", adamw())}, other
                )

if __name__ == "__main__":
    with contextlib.suppress(ImportError):  # captures and logs do without it
        import msprobe.pytorch  # noqa: F401  (once, before the forks)
    make(PAIRS, train)
