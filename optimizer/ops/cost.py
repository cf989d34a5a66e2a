"""Counting the multiply-accumulates of a graph."""

from optimizer.graph import Graph, Node
from optimizer.ops.registry import OPS


def graph_macs(graph: Graph) -> int | None:
    """None if a size that matters is dynamic."""
    counts = [node_macs(node) for node in graph.nodes]
    return None if None in counts else sum(count or 0 for count in counts)


def node_macs(node: Node) -> int | None:
    if node.subgraphs:
        counts = [graph_macs(subgraph) for subgraph in node.subgraphs]
        if None in counts or (node.op != "If" and any(counts)):  # a loop's trip count is not known here
            return None
        return max(count or 0 for count in counts)
    try:
        return int(macs(node)) if (macs := OPS[node.op].macs) else 0
    except Exception:  # a size is dynamic, or the node is invalid
        return None
