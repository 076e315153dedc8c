"""Initialise a model from an earlier one, and keep that model's rows out of the evaluation."""

import copy
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from pyg_kgrec.data.schema import (
    INTERACTION_EDGE_TYPE,
    NODE_TYPES,
    contains_sorted,
    decode_pairs,
    encode_pairs,
    get_interaction_parts,
    sort_distinct_keys,
)
from pyg_kgrec.errors import InputError
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.nn.models.base import RecommendationModel
from pyg_kgrec.recommender.queries import warn_caller
from pyg_kgrec.recommender.recommender import Recommender
from pyg_kgrec.registry import ModelClass, get_model_name
from pyg_kgrec.settings import FULL_TRAIN_RATIO, EvaluationProtocol
from pyg_kgrec.training.trainer import Trainer

# A warm start begins near its optimum, so it needs a shorter wait than a cold one.
EARLY_STOPPING_EPOCHS = 1


def check_warm_start(
    earlier: Recommender, model_class: ModelClass, protocol: str, train_ratio: float
) -> None:
    """Raise `InputError` unless `earlier` can initialise this run without biasing its metrics."""
    names = get_model_name(type(earlier.model)), get_model_name(model_class)
    if names[0] != names[1]:
        raise InputError(f"warm_start holds a {names[0]} model, but model is {names[1]}.")
    if protocol != EvaluationProtocol.TRANSDUCTIVE or train_ratio != FULL_TRAIN_RATIO:
        raise InputError(
            f"warm_start requires protocol transductive and train_ratio {FULL_TRAIN_RATIO}, got "
            f"{protocol} and {train_ratio}: the earlier model has learned rows that these hide."
        )


class WarmStart:
    """An earlier recommender, with its nodes matched by id to those of `data`."""

    def __init__(self, earlier: Recommender, data: HeteroData) -> None:
        self.earlier = earlier
        self.earlier_index = {
            node_type: torch.from_numpy(
                earlier.vocabularies[node_type].find_indices(data[node_type].external_id)
            )
            for node_type in NODE_TYPES
        }
        if (self.earlier_index["item"] < 0).all():
            raise InputError("warm_start and data have no item id in common.")

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the earlier hyperparameters, without the epoch counts that it selected."""
        values = self.earlier.hyperparameters
        values = {name: _remove_epoch_limits(value) for name, value in values.items()}
        return values | {"early_stopping_epochs": EARLY_STOPPING_EPOCHS}

    def exclude_learned_rows(self, split: HeteroData) -> tuple[HeteroData, dict[str, Any]]:
        """Return a split that holds out no row of the earlier training graph, and its summary."""
        parts = list(get_interaction_parts(split).values())
        sizes = [part.size(1) for part in parts]
        rows = torch.cat(parts, dim=1)
        is_learned = self._find_learned_rows(rows)
        part_index = torch.repeat_interleave(torch.tensor(sizes))
        is_redrawn = bool(is_learned[sizes[0] :].any())
        if is_redrawn:
            part_index = _redraw_parts(rows[0], part_index, is_learned)
            split, num_items = copy.copy(split), split["item"].num_nodes
            for index, key in enumerate(get_interaction_parts(split)):
                keys = sort_distinct_keys(encode_pairs(rows[:, part_index == index], num_items))
                split[INTERACTION_EDGE_TYPE][key] = decode_pairs(keys, num_items)
        counts = torch.bincount(part_index, minlength=3).tolist()
        if is_redrawn and counts[2] == 0:
            warn_caller(
                f"warm_start has learned from {int(is_learned.sum()):,} of {sum(sizes):,} rows. "
                "Too few others remain to hold out, so this run has no metrics."
            )
        return split, {
            "num_learned_interactions": int(is_learned.sum()),
            "is_split_redrawn": is_redrawn,
            "num_validation_interactions": counts[1],
            "num_test_interactions": counts[2],
        }

    def _find_learned_rows(self, rows: Tensor) -> Tensor:
        graph = self.earlier.graph
        pairs = torch.stack(
            [self.earlier_index["user"][rows[0]], self.earlier_index["item"][rows[1]]]
        )
        learned_keys = encode_pairs(graph.interactions.cpu(), graph.sizes.num_items)
        keys = encode_pairs(pairs, graph.sizes.num_items)
        return contains_sorted(learned_keys, keys) & (pairs >= 0).all(dim=0)

    @torch.no_grad()
    def initialize_model(self, model: RecommendationModel, graph: CollaborativeGraph) -> None:
        """Copy the weights of the earlier model, or of its member of the same class."""
        modules = self.earlier.model.modules()
        source = next((m for m in modules if type(m).__name__ == type(model).__name__), None)
        if source is None:
            return
        earlier_state, indexed_state = source.state_dict(), model.get_indexed_state()
        parameters = dict(model.named_parameters())
        for name, tensor in model.state_dict().items():
            earlier = earlier_state.get(name)
            if earlier is None:
                continue
            if name in indexed_state:
                self._copy_rows(name, tensor, earlier, indexed_state[name], graph)
            elif name in parameters and tensor.shape == earlier.shape:
                tensor.copy_(earlier)
        model.finish_epoch(graph)

    def _copy_rows(
        self,
        name: str,
        tensor: Tensor,
        earlier: Tensor,
        blocks: tuple[str, ...],
        graph: CollaborativeGraph,
    ) -> None:
        indices, offset = [], 0
        for block in blocks:
            index, earlier_size = self._match_block(block, graph)
            indices.append(torch.where(index >= 0, index + offset, -1))
            offset += earlier_size
        if earlier.shape != (offset, *tensor.shape[1:]):
            raise InputError(
                f"warm_start has {name} of shape {list(earlier.shape)}, but these hyperparameters "
                f"need {[offset, *tensor.shape[1:]]}. Keep the sizes of the earlier model."
            )
        index = torch.cat(indices).to(tensor.device)
        tensor[index >= 0] = earlier.to(tensor.device)[index[index >= 0]]

    def _match_block(self, block: str, graph: CollaborativeGraph) -> tuple[Tensor, int]:
        """Return each row's earlier index, or -1, and the earlier size of the block."""
        if block in NODE_TYPES:
            return self.earlier_index[block], len(self.earlier.vocabularies[block])
        names = self.earlier.graph.flat.relation_names
        # A KG relation may have the name of relation 0, the interaction.
        index_by_name = {name: index for index, name in enumerate(names)}
        indices = [index_by_name.get(name) or -1 for name in graph.flat.relation_names[1:]]
        return torch.tensor([0, *indices]), len(names)


def _remove_epoch_limits(value: Any) -> Any:
    """Remove `max_epochs` from nested hyperparameters, where it is a member's selected count."""
    if not isinstance(value, dict):
        return value
    return {key: _remove_epoch_limits(item) for key, item in value.items() if key != "max_epochs"}


def _redraw_parts(user_index: Tensor, part_index: Tensor, is_learned: Tensor) -> Tensor:
    """Return each row's new part: 0 for training, 1 for validation and 2 for test.

    Unlearned test rows are drawn first, then validation rows, which preserves a split by time.
    Training rows fill each part up to a third of the unlearned rows.
    """
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(user_index)))
    order = order[(part_index - 3 * is_learned)[order].argsort(descending=True, stable=True)]
    # Each user's last row in this order stays in training.
    last_position = torch.zeros(int(user_index.max()) + 1, dtype=torch.long).scatter_reduce_(
        0, user_index[order], torch.arange(len(order)), "amax"
    )
    is_eligible = ~is_learned[order]
    is_eligible[last_position[user_index]] = False
    candidates = order[is_eligible]
    limit = max(int((part_index[candidates] > 0).sum()) // 2, len(candidates) // 3)
    _, num_validation, num_test = torch.bincount(part_index, minlength=3).clamp(max=limit).tolist()
    redrawn = torch.zeros_like(part_index)
    redrawn[candidates[:num_test]] = 2
    redrawn[candidates[num_test : num_test + num_validation]] = 1
    return redrawn


@dataclass
class WarmStartTrainer(Trainer):
    """Initialises every model that it fits, so the members of an ensemble too."""

    warm_start: WarmStart = field(kw_only=True)

    @classmethod
    def from_trainer(cls, trainer: Trainer, warm_start: WarmStart) -> Self:
        values = {item.name: getattr(trainer, item.name) for item in fields(trainer) if item.init}
        return cls(**values, warm_start=warm_start)

    def initialize_model(self, model: RecommendationModel, graph: CollaborativeGraph) -> None:
        self.warm_start.initialize_model(model, graph)
