"""All the kernel graphs of one rank, and which node a file's name stands for."""

from collections import Counter
from collections.abc import Mapping

from dumpwatch.graph.model_graph import Pass
from dumpwatch.graph.operators import KEEPS_STATISTICS, traits
from dumpwatch.model import Tensor
from dumpwatch.sources.mindspore.dataflow import Flow
from dumpwatch.sources.mindspore.ir import GraphFile
from dumpwatch.sources.mindspore.optimizers import UPDATES


def flattened(name: str) -> str:
    """What the name of a node in a graph file has in common with its name in a tensor file of any version."""
    return name.replace("--", "_").replace("/", "_").replace(".", "_").replace(" ", "_").replace("\\", "_")


class _Names:
    """Finds one graph's nodes by the names that files give them."""

    def __init__(self, flow: Flow, earlier: Counter[str]) -> None:
        self._exact: dict[str, int] = {}
        self._parameters: dict[str, int] = {}
        self._stems: dict[str, list[int]] = {}
        for index, node in enumerate(flow.nodes):
            flat = flattened(node.name)
            if node.op_type == "Parameter":
                self._parameters[node.name] = index
                self._parameters.setdefault(flat, index)
            else:
                self._exact[node.name.rpartition("/")[2]] = self._exact[flat] = index
                self._stems.setdefault(flat.rpartition("-op")[0], []).append(index)
        self._first = {stem: earlier[stem] for stem in self._stems}
        earlier.update({stem: len(indices) for stem, indices in self._stems.items()})

    def find(self, tensor: Tensor) -> int | None:
        flat = flattened(tensor.node)
        if tensor.op_type == "Parameter":
            return self._parameters.get(tensor.node, self._parameters.get(flat))
        # The number in a 2.10 file name is not the graph's. It counts the operators of one scope and type in the
        # order the graph file lists them, and goes on counting through the job's later graphs.
        stem, _, digits = flat.rpartition("-op")
        indices = self._stems.get(stem)
        if not indices or not digits.isdecimal() or len(digits) > 9:
            return self._exact.get(flat)
        position = int(digits) - self._first[stem]
        if 0 <= position < len(indices):
            return indices[position]
        return self._exact.get(flat, indices[int(digits) % len(indices)])


class Program:
    def __init__(self, files: Mapping[int, GraphFile]) -> None:
        self.files = dict(sorted(files.items()))
        self.flows = {graph: Flow(file.ir) for graph, file in self.files.items()}
        counted: Counter[str] = Counter()
        self._names = {graph: _Names(flow, counted) for graph, flow in self.flows.items()}
        flows = self.flows.values()
        scales = {flow.nodes[flow.scale].name for flow in flows if flow.scale is not None}
        trains = any(flow.differentiates or flow.only_updates for flow in flows)
        used = {
            node.name
            for flow in flows
            for index, node in enumerate(flow.nodes)
            if node.stored and node.real and flow.forward[index] and (flow.users[index] or not trains)
        }
        fused = {
            name
            for flow in flows
            for name, update in flow.updates.items()
            if flow.only_updates and not flow.nodes[update.node].op_type.startswith(("Assign", "Inplace"))
        }
        self.statistics = {
            name
            for flow in flows
            for index, node in enumerate(flow.nodes)
            if traits(node.op_type) & KEEPS_STATISTICS
            for name in flow.stored_arguments(index, slice(3, 5))
        }
        """The names of the norms' moving means and variances."""
        self.moments = {
            name
            for flow in flows
            for index, node in enumerate(flow.nodes)
            if node.op_type in UPDATES
            for name in flow.stored_arguments(index, slice(1, min(filter(None, UPDATES[node.op_type]))))
        }
        """The names of what the fused optimizers keep for each weight."""
        self.weights = (used | fused) - scales - self.statistics
        """The names of the stored parameters that the model computes with."""
        self.scales = scales
        apart = any(flow.only_differentiates for flow in flows)
        self.passes: dict[int, Pass] = {
            graph: "backward" if flow.only_differentiates else "update" if flow.only_updates else "forward"
            for graph, flow in self.flows.items()
            if apart and (flow.only_differentiates or not flow.differentiates)
        }
        self.trained = {name for flow in flows for name in flow.updates} & self.weights

    def find(self, tensor: Tensor) -> int | None:
        """The position of the tensor's node in `flows[tensor.graph]`."""
        names = self._names.get(tensor.graph)
        return names.find(tensor) if names else None
