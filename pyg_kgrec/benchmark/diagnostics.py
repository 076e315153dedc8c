"""What a final run records about its fitted model, beyond the metrics."""

from typing import Any

import torch
from torch import Tensor

from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.nn.models.lightkg import LightKG
from pyg_kgrec.nn.models.linear_propagation import LinearPropagationModel
from pyg_kgrec.training.analysis import compute_analyses
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import Experiment


@torch.no_grad()
def compute_diagnostics(experiment: Experiment, cutoffs: list[int], seed: int) -> dict[str, Any]:
    """Return the complexity, the analyses on test and, where they exist, the model's weights."""
    model, prepared = experiment.fit.model, experiment.prepared
    score_items = create_score_function(model, prepared.graph)
    diagnostics = compute_analyses(score_items, prepared.test, prepared.graph, cutoffs, seed)
    diagnostics["num_parameters"] = sum(parameter.numel() for parameter in model.parameters())
    coefficients = _compute_coefficients(model, prepared.graph)
    if coefficients is not None and coefficients.numel():
        diagnostics["coefficient_mean"] = float(coefficients.double().mean())
        diagnostics["coefficient_variance"] = float(coefficients.double().var(correction=0))
    if isinstance(model, LightKG):
        names = model.select_graph(prepared.graph).flat.relation_names
        directed_names = [*names, *(f"{name} (inverse)" for name in names)]
        scalars = model.get_relation_weights().tolist()
        diagnostics["relation_scalars"] = list(zip(directed_names, scalars, strict=True))
    return diagnostics


def _compute_coefficients(model: RecommendationModel, graph: CollaborativeGraph) -> Tensor | None:
    """Return the scalar by which each edge's message is multiplied, if the model has one."""
    if isinstance(model, LinearPropagationModel):
        edges = model.select_graph(graph).relational_graph
        return edges.normalization * model.get_relation_weights()[edges.edge_type]
    compute_attention = getattr(model, "compute_attention", None)
    return compute_attention(graph) if compute_attention else None
