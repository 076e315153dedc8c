import sys
from fractions import Fraction
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_kgrec import train_recommender
from pyg_kgrec.data import convert_ogb_dataset, evaluate_with_ogb
from pyg_kgrec.errors import InputError
from tests.data.helper import get_named_triples, get_pairs

pytestmark = pytest.mark.skipif(find_spec("ogb") is None, reason="the ogb extra is not installed")

TRAINING_EDGES = {
    ("disease", "disease-protein", "protein"): [[0, 0], [1, 0], [2, 1]],
    ("drug", "drug-disease", "disease"): [[0, 0], [1, 1], [2, 2]],
}


def write_table(path, rows, header=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows).to_csv(path, header=header, index=False)


@pytest.fixture
def directory(tmp_path):
    """A dataset in the on-disk format of ogbl-biokg."""
    raw = tmp_path / "raw"
    write_table(raw / "num-node-dict.csv.gz", [{"disease": 3, "drug": 3, "protein": 2}], True)
    write_table(raw / "triplet-type-list.csv.gz", list(TRAINING_EDGES))
    for relation, (edge_type, edges) in enumerate(TRAINING_EDGES.items()):
        relation_directory = raw / "relations" / "___".join(edge_type)
        write_table(relation_directory / "edge.csv.gz", edges)
        write_table(relation_directory / "num-edge-list.csv.gz", [len(edges)])
        write_table(relation_directory / "edge_reltype.csv.gz", [relation] * len(edges))
    (tmp_path / "split" / "random").mkdir(parents=True)
    for name, tail in (("valid", 1), ("test", 2)):
        rows = {
            "head_type": ["drug", "disease"],
            "head": np.array([0, 0]),
            "relation": np.array([1, 0]),
            "tail_type": ["disease", "protein"],
            "tail": np.array([tail, 1]),
            "head_neg": np.array([[1, 2], [1, 2]]),
            "tail_neg": np.array([[0, 3 - tail], [0, 0]]),
        }
        torch.save(rows, tmp_path / "split" / "random" / f"{name}.pt")
    return tmp_path


def test_conversion_keeps_the_split(directory, capsys):
    data = convert_ogb_dataset(directory, "drug-disease")
    assert get_pairs(data) == {("0", "0"), ("1", "1"), ("2", "2")}
    assert get_pairs(data, "validation_edge_index") == {("0", "1")}
    assert get_pairs(data, "test_edge_index") == {("0", "2")}
    assert {(triple[1], triple[4]) for triple in get_named_triples(data)} == {
        ("0", "protein:0"),
        ("1", "protein:0"),
        ("2", "protein:1"),
    }
    assert capsys.readouterr().out == ""
    assert sys.modules["ogb.version"].check_outdated is None


def test_evaluator_ranks_heads_and_tails(directory):
    def score_pairs(user_ids, item_ids):
        return np.array(user_ids, dtype=float) + np.array(item_ids, dtype=float)

    # The test pair (0, 2) is first among its tails and third among its heads.
    expected = {"mrr": pytest.approx(2 / 3), "hits@1": 0.5, "hits@3": 1, "hits@10": 1}
    for scorer in (score_pairs, SimpleNamespace(score_pairs=score_pairs)):
        assert evaluate_with_ogb(scorer, directory, "drug-disease") == expected
    metrics = evaluate_with_ogb(score_pairs, directory, "drug-disease", "validation")
    assert metrics["mrr"] == pytest.approx(5 / 12)


def test_nan_score_is_an_error(directory):
    with pytest.raises(InputError, match="NaN"):
        evaluate_with_ogb(lambda users, _: [np.nan] * len(users), directory, "drug-disease")


def test_invalid_input_is_refused(directory):
    with pytest.raises(InputError, match="Did you mean 'drug-disease'"):
        convert_ogb_dataset(directory, "drug_disease")
    with pytest.raises(InputError, match="not the raw files"):
        convert_ogb_dataset(directory / "absent", "drug-disease")
    torch.save({"head": Fraction(1)}, directory / "split" / "random" / "test.pt")
    with pytest.raises(InputError, match="not a file of arrays"):
        convert_ogb_dataset(directory, "drug-disease")


def test_recommender_is_scored_unless_refitted(directory):
    data = convert_ogb_dataset(directory, "drug-disease")
    recommender = train_recommender(data, model="lightkg", max_epochs=1, refit=False)
    assert 1 / 3 <= evaluate_with_ogb(recommender, directory, "drug-disease")["mrr"] <= 1
    with pytest.raises(InputError, match="refit=False"):
        evaluate_with_ogb(train_recommender(data, model="popularity"), directory, "drug-disease")
