"""What feeds what, each tensor's role, and its line of code, in the same terms for every source."""

from dumpwatch.graph.graphs import Graph, Graphs
from dumpwatch.roles import Role, Weight

__all__ = ["Graph", "Graphs", "Role", "Weight"]
