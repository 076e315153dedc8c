"""Features from truncated singular value decompositions of the interactions and of the KG."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.schema import decode_pairs, encode_pairs, sort_distinct_keys
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.sparse import SparseMatrix, SparsePattern

NUM_POWER_ITERATIONS = 6
OVERSAMPLING = 16
# Added to degrees, so that small components do not take the leading singular vectors.
DEGREE_OFFSET = 10.0


def compute_singular_vectors(matrix: SparseMatrix, rank: int, generator: torch.Generator) -> Tensor:
    """Return the leading `rank` right singular vectors as columns, 0 beyond the matrix rank."""
    num_columns = matrix.pattern.shape[1]
    shape = (num_columns, min(rank + OVERSAMPLING, num_columns))
    basis = torch.randn(shape, generator=generator, device=generator.device)
    basis = basis.to(matrix.values.device)
    for _ in range(NUM_POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix.multiply(matrix @ basis, transpose=True)).Q
    projection = matrix @ basis
    eigenvalues, rotation = torch.linalg.eigh((projection.t() @ projection).double())
    rotation = rotation * (eigenvalues > 1e-6 * eigenvalues[-1])
    vectors = basis @ rotation.flip(1)[:, :rank].float()
    # Fixed signs keep the vectors of similar graphs similar.
    return F.pad(vectors * vectors.pow(3).sum(0).sign(), (0, rank - vectors.size(1)))


def _normalize_entries(pattern: SparsePattern, weight: Tensor) -> SparseMatrix:
    """Divide each entry by the square roots of its row's and column's offset degrees."""
    values = weight
    for index, size in zip((pattern.row, pattern.column), pattern.shape, strict=True):
        degree = weight.new_full((size,), DEGREE_OFFSET).scatter_add_(0, index, weight)
        values = values * degree.rsqrt().index_select(0, index)
    return SparseMatrix(pattern, values)


def compute_item_basis(graph: CollaborativeGraph, rank: int, generator: torch.Generator) -> Tensor:
    """Return the [num_items, rank] singular vectors of the normalised interaction matrix."""
    matrix = _normalize_entries(graph.interaction_pattern, graph.interaction_weight)
    return compute_singular_vectors(matrix, rank, generator)


def compute_item_factors(graph: CollaborativeGraph, basis: Tensor) -> Tensor:
    """Return unit-length item factors of the visible interactions, and 0 for an item without any.

    `basis` encodes every training row. One power iteration on the visible rows attenuates what it
    holds about the hidden ones, and keeps its columns aligned between steps.
    """
    matrix = _normalize_entries(graph.interaction_pattern, graph.interaction_weight.detach())
    factors = matrix.multiply(matrix @ basis, transpose=True)
    return F.normalize(factors / factors.square().sum(0).sqrt().clamp(min=1e-12))


def find_neighbor_pairs(triples: Tensor, num_nodes: int) -> Tensor:
    """Return the distinct [2, n] pairs of nodes that a triple joins, in both directions."""
    edges = torch.cat([triples[::2], triples[::2].flip(0)], dim=1)
    return decode_pairs(sort_distinct_keys(encode_pairs(edges, num_nodes)), num_nodes)


def compute_kg_factors(
    triples: Tensor, num_nodes: int, num_items: int, rank: int, generator: torch.Generator
) -> Tensor:
    """Return unit-length factors of the items' KG neighbourhoods, for items and entities.

    Args:
        triples: [3, n] heads, relations and tails. Items come first among the nodes.
        num_nodes: The number of items and entities.
        num_items: The number of items.
        rank: The number of columns.
        generator: Draws the initial subspace.
    """
    edges = find_neighbor_pairs(triples, num_nodes)
    items, neighbors = edges[:, edges[0] < num_items]
    # A neighbour of one item says nothing about similarity.
    is_shared = torch.bincount(neighbors, minlength=num_nodes)[neighbors] > 1
    columns, column_index = neighbors[is_shared].unique(return_inverse=True)
    factors = torch.zeros(num_nodes, rank, device=triples.device)
    if columns.numel():
        pattern = SparsePattern(items[is_shared], column_index, (num_items, columns.numel()))
        matrix = _normalize_entries(pattern, factors.new_ones(column_index.numel()))
        vectors = compute_singular_vectors(matrix, rank, generator)
        factors[columns] = vectors
        factors[:num_items] += matrix @ vectors
    # Rows outside the leading subspace hold rounding noise, which must not reach unit length.
    return F.normalize(factors, eps=1e-4)
