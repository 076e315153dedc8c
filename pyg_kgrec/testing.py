"""The contract that every model meets, as checks that also run on a user's own model."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import create_hetero_data
from pyg_kgrec.data.splits import split_interactions
from pyg_kgrec.errors import DataWarning
from pyg_kgrec.nn.collaborative import CollaborativeGraph, UserQueries
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.registry import ModelClass, get_model_name, resolve_model_class
from pyg_kgrec.settings import EvaluationProtocol
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.experiment import Experiment, PreparedSplit, run_experiment
from pyg_kgrec.training.presets import resolve_hyperparameters, resolve_recipe
from pyg_kgrec.training.trainer import Trainer, create_model

__all__ = ["check_model"]

NUM_GROUPS, USERS_PER_GROUP, ITEMS_PER_GROUP, ITEMS_PER_USER = 8, 12, 15, 10
MIN_SIGNAL_RECALL = 0.4  # Recall@10 is about 0.09 by chance, and 1 with the groups known.
SHORT_FIT = {"max_epochs": 2}


def check_model(
    model: "str | ModelClass",
    *,
    device: torch.device | str = "cpu",
    is_personalized: bool = True,
    **hyperparameters: Any,
) -> None:
    """Fit `model` on small generated datasets. Raise `AssertionError` if it breaks the contract.

    The model must recover a synthetic signal, give finite scores that do not depend on the other
    queries of a batch, repeat exactly with a seed on a CPU, be restored from its `state_dict`, run
    under each of its protocols and its paper preset, and accept degenerate graphs.

    Args:
        model: A built-in name, `my_model.py:MyModel`, or a `RecommendationModel` subclass.
        device: Where the fits run.
        is_personalized: `False` skips the signal, for a model that ranks equally for all users.
        **hyperparameters: Values that replace the model's defaults in every fit.
    """
    contract = _Contract(resolve_model_class(model), resolve_device(device), hyperparameters)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        contract.check_search_spaces()
        if is_personalized:
            contract.check_signal()
        contract.check_protocols()
        contract.check_degenerate_graphs()


@dataclass(frozen=True)
class _Contract:
    model_class: ModelClass
    device: torch.device
    hyperparameters: Mapping[str, Any]

    def require_condition(self, condition: bool | Tensor, message: str) -> None:
        if not condition:
            raise AssertionError(f"{get_model_name(self.model_class)}: {message}")

    def fit_model(
        self, split: HeteroData, overrides: Mapping[str, Any], preset: str | None = None
    ) -> Experiment:
        values = {**self.hyperparameters, **overrides}
        values = resolve_hyperparameters(self.model_class, preset, "", values)
        prepared = PreparedSplit(split, self.device)
        return run_experiment(prepared, self.model_class, values, Trainer(), parts=["test"])

    def check_search_spaces(self) -> None:
        for space in (self.model_class.search_space, self.model_class.paper_search_space):
            unknown_names = space.keys() - self.model_class.complete_hyperparameters({}).keys()
            message = f"a search space has the unknown hyperparameters {sorted(unknown_names)}."
            self.require_condition(not unknown_names, message)
            for name, values in space.items():
                for value in values if isinstance(values, list) else ():
                    self.model_class.complete_hyperparameters({name: value})

    def check_signal(self) -> None:
        overrides = {"max_epochs": self.hyperparameters.get("max_epochs", 30)}
        experiment = self.fit_model(split_interactions(_generate_grouped_dataset()), overrides)
        recall = experiment.evaluations["test"].metrics["recall@10"]
        self.require_condition(
            recall >= MIN_SIGNAL_RECALL,
            f"recall@10 on the synthetic signal is {recall:.3f}, expected {MIN_SIGNAL_RECALL}.",
        )

    def check_protocols(self) -> None:
        for protocol in sorted(self.model_class.supported_protocols):
            split = split_interactions(_generate_grouped_dataset(), protocol)
            experiment = self.fit_model(split, SHORT_FIT)
            scores = self.check_scores(experiment, f"protocol {protocol}")
            self.check_state(experiment, scores)
            if protocol is not EvaluationProtocol.TRANSDUCTIVE:
                continue
            if self.device.type == "cpu":
                repeated = self.check_scores(self.fit_model(split, SHORT_FIT), "a second fit")
                message = "two fits with the same seed give different scores."
                self.require_condition(torch.equal(scores, repeated), message)
            if resolve_recipe(self.model_class, "paper") == "paper":
                self.check_scores(self.fit_model(split, SHORT_FIT, "paper"), "preset paper")

    def check_degenerate_graphs(self) -> None:
        for description, data in _create_degenerate_datasets().items():
            try:
                self.check_scores(self.fit_model(split_interactions(data), SHORT_FIT), description)
            except Exception as error:
                error.add_note(f"check_model's dataset has {description}.")
                raise

    def check_scores(self, experiment: Experiment, context: str) -> Tensor:
        """Check and return the scores of `_get_queries`."""
        graph, queries = experiment.prepared.graph, _get_queries(experiment)
        score_items = create_score_function(experiment.fit.model, graph)
        with torch.no_grad():
            first_scores = score_items(queries)
            scores = first_scores.clone()
            shape = (len(queries), graph.sizes.num_items)
            message = f"scores have shape {tuple(scores.shape)}, expected {shape} ({context})."
            self.require_condition(scores.shape == shape, message)
            self.require_condition(scores.isfinite().all(), f"a score is not finite ({context}).")
            first_scores.fill_(torch.nan)
            last_scores = score_items(queries.slice_queries(len(queries) - 1, len(queries)))
        message = f"score_items must return a new tensor, which the caller overwrites ({context})."
        self.require_condition(last_scores.isfinite().all(), message)
        message = f"a query's scores depend on the other queries of its batch ({context})."
        self.require_condition(_has_equal_scores(last_scores, scores[-1:]), message)
        return scores

    def check_state(self, experiment: Experiment, scores: Tensor) -> None:
        model = experiment.fit.model
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        # A new graph object has none of the structures that the fit has cached.
        graph = CollaborativeGraph(experiment.prepared.graph.flat)
        with torch.random.fork_rng([]):
            restored = create_model(self.model_class, graph, model.hyperparameters)
            restored.restore_state(state)
        with torch.no_grad():
            restored_scores = create_score_function(restored, graph)(_get_queries(experiment))
        message = "scores change after restore_state: all fitted values must be in state_dict."
        self.require_condition(_has_equal_scores(restored_scores, scores), message)
        for name, blocks in model.get_indexed_state().items():
            row_count = sum(_count_block_rows(model, block) for block in blocks)
            message = f"get_indexed_state needs a state_dict entry {name!r} with {row_count} rows."
            self.require_condition(name in state and len(state[name]) == row_count, message)


def _get_queries(experiment: Experiment) -> UserQueries:
    prepared = experiment.prepared
    return (
        prepared.test.queries if prepared.protocol == "new-users" else prepared.graph.user_queries
    )


def _has_equal_scores(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))


def _count_block_rows(model: RecommendationModel, block: str) -> int:
    if block in ("relation", "inverse_relation"):
        return model.sizes.num_relations
    nodes = model.sizes.get_node_slice(block)
    return nodes.stop - nodes.start


def _create_dataset(
    node_counts: tuple[int, int, int], interactions: Any, triples: Mapping[Any, Any]
) -> HeteroData:
    external_ids = {
        node_type: [str(index) for index in range(count)]
        for node_type, count in zip(("user", "item", "entity"), node_counts, strict=True)
    }
    edges = {edge_type: torch.tensor(np.array(pairs)) for edge_type, pairs in triples.items()}
    return create_hetero_data(external_ids, torch.tensor(np.array(interactions)), edges)


def _generate_grouped_dataset() -> HeteroData:
    """Users consume items of their own group, which the interactions and the KG both identify."""
    rng = np.random.default_rng(0)
    num_users, num_items = NUM_GROUPS * USERS_PER_GROUP, NUM_GROUPS * ITEMS_PER_GROUP
    users = np.arange(num_users).repeat(ITEMS_PER_USER)
    positions = rng.random((num_users, ITEMS_PER_GROUP)).argsort(1)[:, :ITEMS_PER_USER].flatten()
    items = np.arange(num_items)
    triples = {
        ("item", "genre", "entity"): (items, items % NUM_GROUPS),
        ("item", "publisher", "entity"): (items, NUM_GROUPS + rng.integers(5, size=num_items)),
    }
    interactions = (users, positions * NUM_GROUPS + users % NUM_GROUPS)
    return _create_dataset((num_users, num_items, NUM_GROUPS + 5), interactions, triples)


def _create_degenerate_datasets() -> dict[str, HeteroData]:
    rows = ([0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3], [0, 1, 2, 3, 1, 2, 4, 0, 3, 4, 2])
    irregular_triples = {
        ("item", "genre", "entity"): ([0, 1, 5], [0, 0, 0]),
        ("item", "parallel", "entity"): ([0], [0]),
        ("item", "self_loop", "item"): ([2], [2]),
        ("entity", "self_loop", "entity"): ([1], [1]),
        ("user", "country", "entity"): ([0], [2]),
        ("user", "wishes", "item"): ([0], [1]),
    }
    description = "isolated nodes, self-loops, parallel edges and relations with one triple"
    return {
        description: _create_dataset((5, 7, 4), rows, irregular_triples),
        "an empty KG": _create_dataset((4, 5, 0), rows, {}),
        "a user who has every item": _create_dataset((2, 2, 0), ([0, 0, 1], [0, 1, 0]), {}),
        "one interaction": _create_dataset((1, 1, 0), ([0], [0]), {}),
    }
