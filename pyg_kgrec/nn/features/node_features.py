"""`NodeFeatures`: the feature matrix of the items and entities."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_kgrec.data.flatten import FlatGraph
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.features.complex import compute_complex_embeddings
from pyg_kgrec.nn.features.spectral import (
    compute_item_basis,
    compute_item_factors,
    compute_kg_factors,
)
from pyg_kgrec.nn.features.text import encode_texts

FEATURE_NODE_TYPES = ("item", "entity")
MAX_DEGREE_RELATIONS = 30
MAX_STANDARD_SCORE = 5.0
MAX_BLOCK_VARIANCE = 64  # A wider block is scaled down, so that it does not dominate the others.
NUM_POPULARITY_FEATURES = 2


@dataclass(frozen=True)
class FeatureOptions:
    """The hyperparameters of the same names. `text_model` is `None` without `use_text`."""

    use_kg: bool
    use_x: bool
    text_model: str | None
    kg_features: str
    kg_feature_dim: int
    num_factors: int


class NodeFeatures(torch.nn.Module):
    """One row per item, then one per entity.

    Attributes:
        content: The columns that do not depend on interactions, for the stored rows.
        content_index: The row of `content` for each item and entity.
        item_basis: The singular vectors from which `forward` derives the item factors.
    """

    content: Tensor
    content_index: Tensor
    item_basis: Tensor

    def __init__(self, options: FeatureOptions) -> None:
        super().__init__()
        self.options = options
        self.register_buffer("content", torch.empty(0, 0))
        self.register_buffer("content_index", torch.empty(0, dtype=torch.long))
        self.register_buffer("item_basis", torch.empty(0, options.num_factors))

    @property
    def num_channels(self) -> int:
        return self.content.size(1) + self.item_basis.size(1) + NUM_POPULARITY_FEATURES

    @torch.no_grad()
    def fit_graph(self, graph: CollaborativeGraph, generator: torch.Generator) -> None:
        """Compute all buffers from the training graph."""
        self.content = compute_content_features(graph.flat, self.options, generator)
        self.content_index = torch.arange(self.content.size(0), device=graph.device)
        self.item_basis = torch.empty(graph.sizes.num_items, 0, device=graph.device)
        if self.options.num_factors:
            self.item_basis = compute_item_basis(graph, self.options.num_factors, generator)

    def retain_rows(self, rows: Tensor) -> None:
        """Store only these rows of `content`. All others share one zero row."""
        self.content = F.pad(self.content[self.content_index[rows]], (0, 0, 0, 1))
        self.content_index.fill_(rows.numel())
        self.content_index[rows] = torch.arange(rows.numel(), device=rows.device)

    def forward(self, graph: CollaborativeGraph, rows: Tensor) -> Tensor:
        """Return these ascending rows. Popularity and factors follow the visible interactions."""
        popularity = graph.item_popularity.detach().unsqueeze(1)
        blocks = [popularity.log1p() / 2, (popularity == 0).float()]
        if self.options.num_factors:
            factors = compute_item_factors(graph, self.item_basis.float())
            blocks.append(factors * factors.size(1) ** 0.5)
        item_rows = rows[: int(torch.searchsorted(rows, graph.sizes.num_items))]
        columns = torch.cat(blocks, dim=1).index_select(0, item_rows).to(self.content.dtype)
        columns = F.pad(columns, (0, 0, 0, rows.numel() - item_rows.numel()))
        return torch.cat([self.content.index_select(0, self.content_index[rows]), columns], dim=1)


def select_content_triples(flat: FlatGraph) -> Tensor:
    """Return the triples that involve no user, with nodes numbered as the feature rows."""
    num_users = flat.sizes.num_users
    heads, relations, tails = flat.triples[:, (flat.triples[::2] >= num_users).all(0)]
    return torch.stack([heads - num_users, relations, tails - num_users])


def compute_content_features(
    flat: FlatGraph, options: FeatureOptions, generator: torch.Generator
) -> Tensor:
    """Return the standardised `x`, text, KG and degree columns of the items and entities."""
    sizes = flat.sizes
    num_rows = sizes.num_items + sizes.num_entities
    blocks = [torch.empty(num_rows, 0, device=flat.device)]
    if options.use_x:
        blocks += [_expand_x(flat, key) for key in FEATURE_NODE_TYPES if key in flat.features]
    has_text = torch.zeros(num_rows, dtype=torch.bool, device=flat.device)
    if options.text_model is not None:
        vectors = _compute_text_vectors(flat, options.text_model)
        has_text = vectors.any(1)
        blocks.append(standardize_columns(vectors, has_text))
    triples = select_content_triples(flat)
    if options.use_kg and triples.numel():
        width = options.kg_feature_dim
        if options.kg_features == "spectral":
            factors = compute_kg_factors(triples, num_rows, sizes.num_items, width, generator)
            blocks.append(factors * width**0.5)
        elif options.kg_features == "complex" and not has_text.all():
            vectors = compute_complex_embeddings(triples, num_rows, width, generator)
            blocks.append(standardize_columns(vectors, vectors.any(1) & ~has_text))
        blocks.append(standardize_columns(compute_degree_features(triples, num_rows)))
    scales = [(MAX_BLOCK_VARIANCE / max(b.size(1), MAX_BLOCK_VARIANCE)) ** 0.5 for b in blocks]
    return torch.cat([block * scale for block, scale in zip(blocks, scales, strict=True)], dim=1)


def standardize_columns(values: Tensor, row_mask: Tensor | None = None) -> Tensor:
    """Return clipped standard scores among the rows of `row_mask`, and 0 in all other rows."""
    selected = values if row_mask is None else values[row_mask]
    if selected.numel() == 0:
        return torch.zeros_like(values)
    deviation, mean = torch.std_mean(selected.double(), dim=0, correction=0)
    scores = ((values - mean) / deviation.masked_fill(deviation == 0, 1)).float()
    scores.clamp_(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
    return scores if row_mask is None else scores * row_mask.unsqueeze(1)


def compute_degree_features(triples: Tensor, num_nodes: int) -> Tensor:
    """Return log1p of each node's KG degree: in total, and in each of the most common relations."""
    heads, relations, tails = triples
    nodes, relations = torch.cat([heads, tails]), torch.cat([2 * relations, 2 * relations + 1])
    counts = torch.bincount(relations)
    width = min(int(counts.count_nonzero()), MAX_DEGREE_RELATIONS)
    column = torch.zeros_like(counts)
    common_relations = counts.argsort(descending=True, stable=True)[:width]
    column[common_relations] = torch.arange(1, width + 1, device=counts.device)
    keys = nodes * (width + 1) + column[relations]
    degree = torch.bincount(keys, minlength=num_nodes * (width + 1)).view(num_nodes, -1)
    degree[:, 0] = degree.sum(1)
    return degree.float().log1p()


def _expand_x(flat: FlatGraph, node_type: str) -> Tensor:
    """Return the standardised `x` of one node type, with zero rows for the other."""
    x, nodes = flat.features[node_type], flat.sizes.get_node_slice(node_type)
    if x.dim() != 2 or x.size(0) != nodes.stop - nodes.start:
        raise InputError(
            f"data[{node_type!r}].x must have shape [{nodes.stop - nodes.start}, channels], "
            f"got {list(x.shape)}."
        )
    if not x.isfinite().all():
        raise InputError(
            f"data[{node_type!r}].x holds NaN or infinite values. Fill them, or set use_x=false."
        )
    padding = (0, 0, nodes.start - flat.sizes.num_users, flat.sizes.num_nodes - nodes.stop)
    return F.pad(standardize_columns(x), padding)


def _compute_text_vectors(flat: FlatGraph, model_name: str) -> Tensor:
    counts = (flat.sizes.num_items, flat.sizes.num_entities)
    texts = np.concatenate(
        [
            flat.texts.get(node_type, np.full(count, "", dtype=object))
            for node_type, count in zip(FEATURE_NODE_TYPES, counts, strict=True)
        ]
    ).tolist()
    if any(text.strip() for text in texts):
        return encode_texts(texts, model_name, flat.device).to(flat.device)
    warnings.warn(
        "use_text is set, but no item or entity has text, so only the other features are used.",
        DataWarning,
        stacklevel=2,
    )
    return torch.empty(len(texts), 0, device=flat.device)
