import errno
import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pyg_kgrec import load_recommender, save_recommender, train_recommender
from pyg_kgrec.data.schema import create_hetero_data
from pyg_kgrec.errors import InputError
from pyg_kgrec.recommender import model_file
from tests.recommender.helper import BiasedFactorization, get_recommender

METADATA = {"format": "pyg_kgrec", "version": "1"}


@pytest.fixture
def path(tmp_path):
    save_recommender(get_recommender(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite_manifest(path, **changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    manifest = json.loads(tensors["manifest"].numpy().tobytes()) | changes
    tensors["manifest"] = torch.tensor(list(json.dumps(manifest).encode()), dtype=torch.uint8)
    save_file(tensors, path, METADATA | {"crc32": model_file.compute_checksum(tensors)})


def fit_items(item_ids):
    data = create_hetero_data(
        {"user": ["u"], "item": item_ids}, torch.zeros(2, 1, dtype=torch.long)
    )
    return train_recommender(data, "popularity", device="cpu")


@given(item_ids=st.lists(st.text(), min_size=1, unique=True))
def test_any_ids_are_restored(tmp_path_factory, item_ids):
    path = tmp_path_factory.getbasetemp() / "ids.safetensors"
    save_recommender(fit_items(item_ids), path)
    frame = load_recommender(path).recommend_items("u", len(item_ids), exclude_seen=False)
    assert sorted(frame["item_id"]) == sorted(item_ids)


def test_the_header_does_not_grow_with_the_vocabulary(path):
    save_recommender(fit_items([f"item{index}" for index in range(50_000)]), path)
    assert int.from_bytes(path.read_bytes()[:8], "little") < 2000
    with safe_open(path, "pt") as file:
        assert file.metadata().items() >= METADATA.items()


def test_a_loaded_model_is_independent_of_its_file(path):
    state = torch.get_rng_state()
    loaded = load_recommender(path, device="cpu")
    assert torch.equal(torch.get_rng_state(), state)
    path.write_bytes(b"")
    save_recommender(loaded, path)
    expected = get_recommender().explain_recommendation("u3", "i47")
    pd.testing.assert_frame_equal(
        load_recommender(path, device="cpu").explain_recommendation("u3", "i47"), expected
    )


@pytest.mark.parametrize("kept_share", [0, 0.001, 0.5, 0.9999])
def test_a_truncated_file_is_refused(path, kept_share):
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_share * len(content))])
    with pytest.raises(InputError, match="truncated"):
        load_recommender(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "not a pyg_kgrec model file"),
        (METADATA | {"version": "2"}, "format version 2.*Upgrade"),
        (METADATA, "damaged"),
    ],
)
def test_a_foreign_or_newer_file_is_refused(path, metadata, message):
    save_file({"weight": torch.ones(2)}, path, metadata)
    with pytest.raises(InputError, match=message):
        load_recommender(path)


def test_a_flipped_bit_is_detected(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum does not match"):
        load_recommender(path)


def test_a_pickle_a_directory_and_a_missing_file_are_refused(path):
    torch.save({"weight": torch.ones(2)}, path)
    with pytest.raises(InputError, match="not a model file"):
        load_recommender(path)
    for other_path in (path.parent, path.parent / "missing"):
        with pytest.raises(InputError, match="does not exist, or is not a regular file"):
            load_recommender(other_path)


def test_an_own_class_must_be_passed(path):
    save_recommender(get_recommender(BiasedFactorization, scale=3.0), path)
    with pytest.raises(InputError, match=r"BiasedFactorization model.*model_class"):
        load_recommender(path)
    with pytest.raises(InputError, match="holds a BiasedFactorization model, not lightkg"):
        load_recommender(path, "lightkg")
    assert load_recommender(path, BiasedFactorization).model.scale == 3.0


def test_a_source_file_named_in_the_model_file_is_not_imported(path):
    source_path, marker_path = path.with_name("model.py"), path.with_name("imported")
    source_path.write_text(f"open({str(marker_path)!r}, 'w').close()")
    rewrite_manifest(path, model=f"{source_path}:Model")
    with pytest.raises(InputError, match="not built in"):
        load_recommender(path)
    assert not marker_path.exists()


def test_weights_that_do_not_fit_the_class_are_refused(path):
    rewrite_manifest(path, hyperparameters={"embedding_dim": 3})
    with pytest.raises(InputError, match="does not match LightKG"):
        load_recommender(path)


def test_a_failed_write_keeps_the_earlier_file(path, monkeypatch):
    def write_until_full(tensors, temporary_path, metadata):
        Path(temporary_path).write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    content = path.read_bytes()
    monkeypatch.setattr(model_file, "save_file", write_until_full)
    with pytest.raises(OSError, match="No space left"):
        save_recommender(get_recommender(), path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_a_saved_file_has_the_permissions_of_an_ordinary_or_the_replaced_file(path):
    path.with_name("ordinary").touch()
    assert path.stat().st_mode == path.with_name("ordinary").stat().st_mode
    path.chmod(0o640)
    save_recommender(get_recommender(), path)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_version_1_file_gives_its_recorded_recommendations():
    """The file holds LightKG on the synthetic `get_dataset()`. Never regenerate it."""
    directory = Path(__file__).with_name("fixtures")
    recommender = load_recommender(directory / "version_1.safetensors", device="cpu")
    frame = recommender.recommend_items(["u0", "u1"], 3, user_histories={"new": ["i0", "i4"]})
    pd.testing.assert_frame_equal(frame, pd.read_csv(directory / "version_1.csv"), atol=1e-4)
    assert recommender.get_item_labels("i3") == ["Film 3"]
