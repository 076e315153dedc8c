"""Recast an OGB heterogeneous link dataset, such as ogbl-biokg, as a recommendation task."""

import contextlib
import importlib
import pickle
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import numpy as np
import torch
from torch_geometric.data import HeteroData

from pyg_kgrec.data.conversion import convert_hetero_data
from pyg_kgrec.data.schema import EdgeType, EvaluationPart
from pyg_kgrec.errors import InputError, describe_unknown_name

_SPLIT_NAMES = {"validation": "valid", "test": "test"}
_MAX_PAIRS_PER_CALL = 2**20

type ScoreFunction = Callable[[Sequence[str], Sequence[str]], Any]


class PairScorer(Protocol):
    def score_pairs(self, user_ids: Any, item_ids: Any) -> Any: ...


@dataclass(frozen=True)
class _Task:
    """OGB's training graph, and its held-out rows of one relation by part."""

    graph: dict[str, Any]
    edge_type: EdgeType
    held_out_rows: dict[str, dict[str, np.ndarray]]


def convert_ogb_dataset(directory: str | Path, relation: str | EdgeType) -> HeteroData:
    """Convert an OGB dataset to a collaborative KG that keeps OGB's split.

    The heads of `relation` are the users and its tails the items; ids are OGB's node indices.
    The KG holds the training triples of the other relations, and none of their held-out ones.

    Args:
        directory: The extracted dataset, which contains `raw` and `split`.
        relation: A relation between two node types, such as `drug-disease`, or its edge type.
    """
    task = _read_task(Path(directory), relation)
    source = HeteroData()
    for node_type, num_nodes in task.graph["num_nodes_dict"].items():
        source[node_type].num_nodes = int(num_nodes)
    for node_type, x in (task.graph.get("node_feat_dict") or {}).items():
        source[node_type].x = torch.tensor(x)
    for edge_type, edge_index in task.graph["edge_index_dict"].items():
        source[edge_type].edge_index = torch.tensor(edge_index)
    for part, rows in task.held_out_rows.items():
        source[task.edge_type][f"{part}_edge_index"] = torch.tensor(
            np.stack([rows["head"], rows["tail"]])
        )
    return convert_hetero_data(source, task.edge_type, name=Path(directory).resolve().name)


def evaluate_with_ogb(
    scorer: PairScorer | ScoreFunction,
    directory: str | Path,
    relation: str | EdgeType,
    part: EvaluationPart = "test",
) -> dict[str, float]:
    """Return `mrr` and `hits@1`, `hits@3` and `hits@10` from OGB's Evaluator.

    As in OGB, each held-out pair is ranked against its sampled tails and against its sampled heads.

    Args:
        scorer: A function of (user_ids, item_ids) that returns one score per pair, or an object
            with such a `score_pairs` method. It must not have been fitted on `part`.
        directory: As in `convert_ogb_dataset`.
        relation: As in `convert_ogb_dataset`.
        part: `validation` or `test`.
    """
    if part not in _SPLIT_NAMES:
        raise InputError(describe_unknown_name("part", part, _SPLIT_NAMES))
    if getattr(scorer, "result", {}).get("is_refitted"):
        raise InputError(
            f"scorer was refitted on all rows, OGB's {part} rows included. Train with refit=False."
        )
    task = _read_task(Path(directory), relation)
    rows = task.held_out_rows[part]
    if len(rows["head"]) == 0 or not rows.keys() & {"head_neg", "tail_neg"}:
        raise InputError(f"{directory}: no {part} rows with negatives for {task.edge_type}.")
    score_pairs = scorer if callable(scorer) else scorer.score_pairs
    ids = np.arange(max(task.graph["num_nodes_dict"].values())).astype(str).astype(object)

    def score_indices(heads: np.ndarray, tails: np.ndarray) -> torch.Tensor:
        heads, tails = np.broadcast_arrays(heads, tails)
        scores = score_pairs(ids[heads.ravel()].tolist(), ids[tails.ravel()].tolist())
        scores = torch.as_tensor(scores, dtype=torch.float64).detach().cpu()
        # The Evaluator would give a NaN the best rank.
        if scores.numel() != heads.size or scores.isnan().any():
            raise InputError(f"scorer must return {heads.size} scores, none of them NaN.")
        return scores.reshape(heads.shape)

    # Every OGB dataset with sampled negatives per row has this Evaluator.
    evaluator = _import_ogb("ogb.linkproppred").Evaluator("ogbl-biokg")
    results = []
    for side in [side for side in ("head", "tail") if f"{side}_neg" in rows]:
        candidates = np.column_stack([rows[side], rows[f"{side}_neg"]])
        chunk_size = max(_MAX_PAIRS_PER_CALL // candidates.shape[1], 1)
        for start in range(0, len(candidates), chunk_size):
            chunk = slice(start, start + chunk_size)
            pairs = {key: rows[key][chunk, None] for key in ("head", "tail")}
            pairs[side] = candidates[chunk]
            scores = score_indices(pairs["head"], pairs["tail"])
            inputs = {"y_pred_pos": scores[:, 0].contiguous(), "y_pred_neg": scores[:, 1:]}
            results.append(evaluator.eval(inputs))
    return {
        key.removesuffix("_list"): torch.cat([result[key] for result in results]).mean().item()
        for key in results[0]
    }


def _import_ogb(module_name: str) -> ModuleType:
    """Import a module of ogb without the online version check, which needs `outdated`."""
    previous_module = sys.modules.get("outdated")
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            "OGB datasets need the ogb extra: pip install 'pyg_kgrec[ogb]'."
        ) from error
    finally:
        if previous_module is None:
            del sys.modules["outdated"]
        else:
            sys.modules["outdated"] = previous_module


def _read_task(directory: Path, relation: str | EdgeType) -> _Task:
    # OGB's dataset classes prompt on standard input and unpickle arbitrary objects.
    readers = _import_ogb("ogb.io.read_graph_raw")
    raw_directory = directory / "raw"
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if (raw_directory / "edge_index_dict.npz").exists():
                graph = readers.read_binary_heterograph_raw(str(raw_directory))[0]
            else:
                graph = readers.read_csv_heterograph_raw(
                    str(raw_directory), additional_edge_files=["edge_reltype"]
                )[0]
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise InputError(
            f"{raw_directory}: not the raw files of an OGB heterogeneous graph ({error}). "
            "Download and extract the dataset from https://ogb.stanford.edu/docs/linkprop/."
        ) from error

    edge_types = list(graph["edge_index_dict"])
    matches = [edge_type for edge_type in edge_types if relation in (edge_type, edge_type[1])]
    if len(matches) > 1:
        raise InputError(f"relation {relation!r} is ambiguous; pass one of {matches}.")
    if not matches:
        names = {edge_type[1] for edge_type in edge_types}
        raise InputError(describe_unknown_name("relation", str(relation), names))
    edge_type = matches[0]
    if edge_type not in graph.get("edge_reltype", {}):
        raise InputError(f"{raw_directory}: {edge_type} has no edge_reltype to find its split by.")

    held_out_rows: dict[str, dict[str, np.ndarray]] = {}
    for part, split in _read_splits(directory).items():
        is_selected = np.isin(split["relation"], np.unique(graph["edge_reltype"][edge_type]))
        for side, node_type in zip(("head", "tail"), edge_type[::2], strict=True):
            is_selected &= np.asarray(split[f"{side}_type"]) == node_type
        held_out_rows[part] = {
            key: np.asarray(split[key])[is_selected]
            for key in ("head", "tail", "head_neg", "tail_neg")
            if key in split
        }
    return _Task(graph, edge_type, held_out_rows)


def _read_splits(directory: Path) -> dict[str, dict[str, Any]]:
    split_directories = [path for path in (directory / "split").glob("*") if path.is_dir()]
    if len(split_directories) != 1:
        raise InputError(
            f"{directory / 'split'}: expected one subdirectory, found {len(split_directories)}."
        )
    if (path := split_directories[0] / "split_dict.pt").exists():
        splits = _load_arrays(path)
        return {part: splits[name] for part, name in _SPLIT_NAMES.items()}
    return {
        part: _load_arrays(split_directories[0] / f"{name}.pt")
        for part, name in _SPLIT_NAMES.items()
    }


def _load_arrays(path: Path) -> dict[str, Any]:
    """Load a `torch.save` file that holds only containers, tensors and NumPy arrays."""
    allowed_globals: list[Any] = [np.ndarray, np.dtype]
    allowed_globals += {type(np.dtype(code)) for code in "?bhilqfdUO"}
    functions: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.int64(0))]
    for function in functions:
        # OGB's files name these functions by their module in NumPy 1.
        allowed_globals += [function, (function, f"numpy.core.multiarray.{function.__name__}")]
    try:
        with torch.serialization.safe_globals(allowed_globals):
            return torch.load(path, weights_only=True)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise InputError(f"{path}: missing, truncated, or not a file of arrays.") from error
