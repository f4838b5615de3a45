"""The names of msprobe's records, such as `Torch.exp.0.forward` and `Module.fc1.Linear.backward.0`."""

import re
import sys

from dumpwatch.model import Tensor

_MODULE = re.compile(r"(?:Module|Cell)\.(?:(.*)\.)?[^.]*\.(?:forward|backward|parameters_grad)(?:\.\d+)?")
_IN_PLACE = re.compile(r"__i(?!nvert|nt_|ndex|ter)\w+__|.*[^_]_")
_PHASES = {"forward", "backward", "parameters_grad", "debug"}


def op_type(node: str) -> str:
    """`exp` of `Torch.exp.0.forward`, and `Linear` of `Module.fc1.Linear.forward.0`."""
    for part in node.rsplit(".", 3)[::-1]:
        if part not in _PHASES and not part.isdecimal():
            return sys.intern(part)
    return node


def is_module(node: str) -> bool:
    return node.startswith(("Module.", "Cell."))


def is_distributed(node: str) -> bool:
    return node.startswith("Distributed.")


def forward_name(node: str) -> str:
    """The forward record that a backward record belongs to."""
    if node.endswith(".backward"):
        return node.removesuffix("backward") + "forward"
    return re.sub(r"\.(?:backward|parameters_grad)(?:\.(\d+))?$", lambda end: f".forward.{end[1] or 0}", node)


def parameter_name(tensor: Tensor) -> str | None:
    """`fc1.weight`, for a module's parameter and for its gradient."""
    module = _MODULE.fullmatch(tensor.node)
    if not module or not (tensor.label.startswith("parameters.") or ".parameters_grad" in tensor.node):
        return None
    own = tensor.label.removeprefix("parameters.")
    return f"{module[1]}.{own}" if module[1] else own


def returned_by(tensor: Tensor) -> tuple[str, ...]:
    """`fc1`, for the result of `Module.fc1.Linear.forward.0`."""
    module = _MODULE.fullmatch(tensor.node) if tensor.io == "output" and not is_backward(tensor.node) else None
    return (module[1] or "",) if module else ()


def is_backward(node: str) -> bool:
    """Whether it is the record of a backward call, or of a module's gradients."""
    return ".backward" in node or ".parameters_grad" in node


def children_first(names: list[str]) -> list[str]:
    """The order in which cells returned, for a static graph's file, which lists each cell before those inside it."""
    if not all(name.startswith("Cell.") for name in names):
        return names
    calls = [(match[1] or "", *name.rsplit(".", 2)[1:]) for name in names if (match := _MODULE.fullmatch(name))]
    places = {call: at for at, call in enumerate(calls)}
    ends = list(range(len(calls)))
    for at, (path, *rest) in enumerate(calls):
        while path:
            path = path.rpartition(".")[0]
            parent = places.get((path, *rest), -1)
            if parent > at:
                return names  # it follows what ran inside it, as in any other file
            ends[parent] = at if parent >= 0 else ends[parent]
    order = sorted(range(len(calls)), key=lambda at: (ends[at], -at))
    return [names[at] for at in order] if len(calls) == len(names) else names


def is_in_place(op_type: str) -> bool:
    return bool(_IN_PLACE.fullmatch(op_type))


def display_name(tensor: Tensor) -> str:
    """`mul` for `Tensor.__mul__.0.forward`, and `the backward pass of fc1.Linear` for that module's backward call."""
    name = tensor.op_type.strip("_") if tensor.op_type.startswith("__") else tensor.op_type
    if is_module(tensor.node):
        name = tensor.node.partition(".")[2].rpartition(f"{name}.")[0] + name
    return f"the backward pass of {name}" if is_backward(tensor.node) else name
