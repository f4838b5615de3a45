"""Writes training steps as MindSpore 2.10 dumps them: the graph first, then a `.npy` file for each tensor."""

import linecache
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dumpwatch.demo.tape import Array, Tape, Value


class Dump:
    def __init__(self, root: Path) -> None:
        self._rank = root / "rank_0"
        self._time = 0

    def write(self, iteration: int, tape: Tape, loss: Value) -> None:
        order = self._rank / "execution_order"
        if not order.exists():
            order.mkdir(parents=True)
            (self._rank / "graphs").mkdir()
            (self._rank / "graphs/ms_output_trace_code_graph_0.ir").write_text("\n".join(_graph(tape, loss)))
            names = "".join(f"{node.full_name}\n" for node in tape.nodes)
            (order / "ms_execution_order_graph_0.csv").write_text(f"NodeExecutionOrder-FullNameWithScope\n{names}")
        folder = self._rank / "Net/0" / str(iteration)
        folder.mkdir(parents=True)
        with open(order / "ms_global_execution_order_graph_0.csv", "a") as file:
            file.write(f"{iteration}\n")
        for node in tape.nodes:
            name = f"{node.op_type}.{node.full_name.replace('/', '_')}"
            for slot, value in enumerate(node.inputs):
                if isinstance(value, Value):
                    self._save(folder, name, f"input.{slot}", value.array)
            self._save(folder, name, "output.0", node.output.array)
        for parameter in tape.parameters:
            self._save(folder, f"Parameter.{parameter.name.replace('.', '_')}", "output.0", parameter.array)

    def _save(self, folder: Path, name: str, slot: str, array: Array) -> None:
        self._time = max(self._time + 1, time.time_ns() // 1000)
        path = folder / f"{name}.0.0.{self._time}.{slot}.DefaultFormat.Float32.npy"
        np.save(path, array)
        path.chmod(0o400)  # MindSpore's sign that the file is whole


def _type(value: Value | bool) -> str:
    if isinstance(value, Value):
        return f"<Tensor[Float32], ({', '.join(map(str, value.array.shape))})>"
    return "<Bool, NoShape>"


def _graph(tape: Tape, loss: Value) -> Iterator[str]:
    yield from ("# IR entry: @kernel_graph0", "# Total subgraphs: 1", "", f"# Total params: {len(tape.parameters)}")
    yield "# Params:"
    updates = [node for node in tape.nodes if node.op_type == "ApplyMomentum"]
    changed = {each.symbol for node in updates for each in node.inputs[:2] if isinstance(each, Value)}
    for each in tape.parameters:
        if each.is_weight:
            marks = f"ref_key={each.name}, is_parameter{', is_inplace' if each.symbol in changed else ''}"
            shape = ", ".join(map(str, each.array.shape))
            yield f"{each.symbol}: <Ref[Tensor[Float32]], ({shape}), {marks}>  :  has_default  :  IsWeight: true"
        else:
            yield f"{each.symbol}: {_type(each)}  :  IsWeight: false"
    yield from ("", "subgraph @kernel_graph0() {")
    for number, node in enumerate(tape.nodes):
        arguments = ", ".join(each.symbol if isinstance(each, Value) else f"Bool({each:d})" for each in node.inputs)
        yield f"  {node.output.symbol}(CNode_{number}) = {node.op_type}({arguments})"
        yield f"      : ({', '.join(map(_type, node.inputs))}) -> ({_type(node.output)})"
        yield f"      # Fullname with scope: ({node.full_name})"
        text = linecache.getline(node.file, node.line).rstrip("\n")
        # Below the package only: a path into site-packages would pass for the framework's code, not the user's.
        file = "/".join(Path(node.file).parts[-3:])
        yield f"      # In file {file}:{node.line}, {len(text) - len(text.lstrip())}~{len(text)}/{text}/"
    end = len(tape.nodes)
    yield f"  %{end}(success) = MakeTuple({', '.join(node.output.symbol for node in updates)})"
    yield "      # Fullname with scope: (Default/MakeTuple-op0)"
    yield f"  %{end + 1}(loss) = Depend({loss.symbol}, %{end})"
    yield "      # Fullname with scope: (Default/Depend-op0)"
    yield f"  Return(%{end + 1})"
    yield "      # Fullname with scope: (Default/Return-op0)"
    yield from ("}", "")
