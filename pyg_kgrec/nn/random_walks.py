"""PinSAGE's neighbourhoods: the items that short random walks visit most often."""

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

CHUNK_VISITS = 2**22


class _NeighborLists:
    """The visible interactions, grouped by user or, with `transpose`, by item."""

    def __init__(self, graph: CollaborativeGraph, transpose: bool) -> None:
        layout = graph.interaction_pattern.get_layout(transpose)
        is_visible = graph.interaction_weight.index_select(0, layout.order) != 0
        # A node without neighbours reads another node's entry, or the padding.
        self.index = torch.nn.functional.pad(layout.index[is_visible], (0, 1))
        degree = graph.item_popularity if transpose else graph.history_length
        self.degree = degree.detach().int()
        self.start = (self.degree.cumsum(0) - self.degree).int()

    def select_neighbors(self, nodes: Tensor, draws: Tensor) -> Tensor:
        """Return the neighbour of each node that its draw in [0, 1) selects."""
        degree = self.degree.index_select(0, nodes)
        offset = torch.minimum((draws * degree).int(), (degree - 1).clamp_(min=0))
        return self.index.index_select(0, self.start.index_select(0, nodes) + offset)


def sample_importance_matrix(
    graph: CollaborativeGraph,
    num_walks: int,
    walk_length: int,
    num_neighbors: int,
    generator: torch.Generator,
) -> SparseMatrix:
    """Return the [num_items, num_items] visit shares of each item's most visited other items.

    Args:
        graph: The walks follow its visible interactions. An item without any has an empty row.
        num_walks: The walks from each item.
        walk_length: The item-user-item traversals of each walk.
        num_neighbors: The largest number of entries in a row.
        generator: A CPU generator, so that a seed gives the same walks on every device.
    """
    device, num_items = graph.device, graph.sizes.num_items
    # One sequence of draws per walk, shifted per item: each item's walks stay independent.
    walk_draws = torch.rand(2 * walk_length, 1, num_walks, generator=generator).to(device)
    item_draws = torch.rand(2 * walk_length, num_items, 1, generator=generator).to(device)
    neighbor_lists = [_NeighborLists(graph, transpose) for transpose in (True, False)]
    neighbors, counts = [], []
    items = torch.arange(num_items, dtype=torch.int32, device=device)
    for origins in items.split(max(CHUNK_VISITS // (num_walks * walk_length), 1)):
        nodes, path = origins.repeat_interleave(num_walks), []
        for hop in range(2 * walk_length):
            draws = (item_draws[hop, origins] + walk_draws[hop]).frac_().flatten()
            nodes = neighbor_lists[hop % 2].select_neighbors(nodes, draws)
            path.append(nodes.view(-1, num_walks))
        top_items, top_counts = _count_visits(torch.cat(path[1::2], dim=1), origins, num_neighbors)
        neighbors.append(top_items)
        counts.append(top_counts)
    count = torch.cat(counts) * (graph.item_popularity.detach() > 0).unsqueeze(1)
    share = count / count.sum(1, keepdim=True).clamp(min=1)
    rows = items.long().repeat_interleave(count.size(1))
    pattern = SparsePattern(rows, torch.cat(neighbors).flatten().long(), (num_items, num_items))
    return SparseMatrix(pattern, share.flatten())


def _count_visits(visits: Tensor, origins: Tensor, num_neighbors: int) -> tuple[Tensor, Tensor]:
    """Return each row's most frequent values other than its origin, and their counts."""
    width = visits.size(1)
    if visits.is_cpu:
        visits.numpy().sort()  # Several times faster than torch's sort.
    else:
        visits = visits.sort().values
    is_last = torch.nn.functional.pad(visits.diff() != 0, (0, 1), value=True)
    position = torch.arange(1, width + 1, dtype=torch.int32, device=visits.device)
    run_end = (position * is_last).cummax(1).values
    count = run_end.diff(prepend=torch.zeros_like(run_end[:, :1])) * (visits != origins[:, None])
    # Ties go to the later position on every device.
    keys = count.long() * width + position - 1
    top_positions = keys.topk(min(num_neighbors, width), sorted=False).indices
    return visits.gather(1, top_positions), count.gather(1, top_positions).float()
