"""Data flow, roles and source lines, from MindSpore's graph files or inferred from msprobe's records."""

from dumpwatch.graph.graphs import Graph, Graphs
from dumpwatch.graph.roles import Role, Weight

__all__ = ["Graph", "Graphs", "Role", "Weight"]
