"""Run by PyTorch's Python: saves tensors of every type and stride, and prints its own float64 statistics of each."""

import json
import sys
from pathlib import Path

import torch

TYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex32 complex64
complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.transpose(0, 3),
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "offset": lambda x: x[2:],
    "stepped": lambda x: x[1::2, :, 1::3, 2:9],
    "column": lambda x: x[..., 4],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "expanded": lambda x: x[1, :1].expand(3, 6, -1, -1),
    "overlapping": lambda x: x.flatten()[5:900].unfold(0, 40, 7),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "scalar": lambda x: x[3, 2, 1, 5],
    "empty": lambda x: x[:, 3:3],
    "parameter": lambda x: torch.nn.Parameter(x[1], requires_grad=False),
}


def statistics(tensor):
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    values = real.detach().double().flatten()
    finite = values[values.isfinite()]
    masks = {"nan": values.isnan(), "pos_inf": values.isposinf(), "neg_inf": values.isneginf()}
    masks |= {"zero": finite == 0, "negative": finite < 0, "positive": finite > 0}
    found = {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(real.shape), "count": len(values)}
    found |= {name: int(mask.sum()) for name, mask in masks.items()}
    moments = {"min": torch.min, "max": torch.max, "mean": torch.mean, "abs_mean": lambda x: x.abs().mean()}
    moments |= {"sd": lambda x: x.std() if len(x) > 1 else 0, "l2": torch.linalg.vector_norm}
    return found | {name: float(moment(finite)) if len(finite) else None for name, moment in moments.items()}


def tensors():
    torch.manual_seed(0)
    for name in TYPES.split():
        dtype = getattr(torch, name)
        values = torch.randn(5, 7, 33, 300, dtype=torch.complex64 if dtype.is_complex else torch.float64) * 20
        if dtype.is_floating_point or dtype.is_complex:
            for start, special in enumerate([torch.nan, torch.inf, -torch.inf, 0.0]):
                values.view(-1)[start * 3 :: 101] = special
        else:
            values = values.round() if dtype.is_signed else values.round().abs()
        for view, take in VIEWS.items():
            yield f"{name}-{view}.pt", take(values.to(dtype)), 2
    marked = torch.arange(6.0, requires_grad=True)
    marked.note = {"layers": [1, 2.5, None]}
    yield "attributes.pt", marked, 2
    yield "protocol5.pt", torch.arange(6.0)[1::2], 5


if __name__ == "__main__":
    answers = {}
    for name, tensor, protocol in tensors():
        torch.save(tensor, Path(sys.argv[1]) / name, pickle_protocol=protocol)
        answers[name] = statistics(tensor)
    print(json.dumps(answers))
