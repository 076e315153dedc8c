import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F

from pyg_kgrec.data import load_dataset
from pyg_kgrec.data.downloads import CACHE_VARIABLE
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.nn import CollaborativeGraph, SimpleRec
from pyg_kgrec.nn.features import text
from pyg_kgrec.nn.features.text import encode_texts
from pyg_kgrec.training.evaluation import create_score_function
from pyg_kgrec.training.trainer import Trainer, create_model

requires_text_extra = pytest.mark.skipif(
    importlib.util.find_spec("sentence_transformers") is None, reason="needs the text extra"
)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed_texts(monkeypatch):
    """Replace the model, and record the texts of each call."""
    calls = []

    def compute_vectors(texts, model_name, device):
        calls.append(texts)
        return torch.ones(len(texts), 2)

    monkeypatch.setattr(text, "_compute_vectors", compute_vectors)
    return calls


@requires_text_extra
def test_real_model_gives_mean_sentence_vectors(monkeypatch):
    sentences = ["A spaceship lands on Mars.", "Astronauts explore a planet.", "How to bake bread."]
    texts = [*sentences, f"{sentences[0]} {sentences[2]}", " "]
    global_state = torch.get_rng_state()
    vectors = encode_texts(texts)
    assert torch.equal(torch.get_rng_state(), global_state)
    assert vectors.shape == (5, 384)
    similarity = F.cosine_similarity(vectors[:1], vectors[1:3])
    assert similarity[0] > similarity[1] + 0.2
    torch.testing.assert_close(vectors[3], (vectors[0] + vectors[2]) / 2)
    assert not vectors[4].any()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert torch.equal(encode_texts(texts), vectors)


@requires_text_extra
def test_model_with_real_titles_restores_without_the_text_model(shared_data_directory, monkeypatch):
    data = load_dataset(shared_data_directory / "ml-100k")
    data["item"].text[200:] = ""
    graph = CollaborativeGraph.from_hetero_data(data)
    values = {"use_text": True, "use_kg": False, "max_epochs": 1, "embedding_dim": 8}
    model = Trainer().fit_model(SimpleRec, values, graph, None).model
    assert model.features.content[: graph.sizes.num_items].any(1).sum() == 200

    monkeypatch.setattr(text, "_get_cache_path", None)
    restored = create_model(SimpleRec, graph, model.hyperparameters)
    restored.restore_state(model.state_dict())
    scores = [create_score_function(m, graph)(graph.user_queries) for m in (model, restored)]
    assert torch.equal(*scores)


@requires_text_extra
def test_directory_without_a_model_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="Cannot load text_model"):
        encode_texts(["a"], str(tmp_path))


def test_missing_extra_and_blank_model_name_are_input_errors(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match=r"pyg_kgrec\[text\]"):
        encode_texts(["a"])
    with pytest.raises(InputError, match="text_model must be"):
        encode_texts(["a"], "")


def test_cache_key_covers_texts_and_model_files(computed_texts, tmp_path):
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    for texts, weights in [(["a", "b"], "1"), (["ab", ""], None), (["a", "b"], "22")]:
        if weights is not None:
            (model_directory / "weights").write_text(weights)
        encode_texts(texts, str(model_directory))
        encode_texts(texts, str(model_directory))
    assert computed_texts == [["a", "b"], ["ab", ""], ["a", "b"]]


def test_corrupt_cache_file_is_replaced(computed_texts, cache_directory):
    encode_texts(["a"])
    next(cache_directory.rglob("*.safetensors")).write_bytes(b"truncated")
    assert encode_texts(["a"]).tolist() == encode_texts(["a"]).tolist() == [[1, 1]]
    assert len(computed_texts) == 2


def test_unwritable_cache_warns_and_returns_the_vectors(computed_texts, cache_directory):
    cache_directory.write_text("a file")
    with pytest.warns(DataWarning, match=CACHE_VARIABLE):
        assert encode_texts(["a"]).tolist() == [[1, 1]]


def test_initials_do_not_end_a_sentence():
    sentences = text.SENTENCE_BOUNDARY.split("Mr. J. Smith (1999). A drama!\nShot in Rome")
    assert sentences == ["Mr. J. Smith (1999).", "A drama!", "Shot in Rome"]
