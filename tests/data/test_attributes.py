import numpy as np
import pandas as pd
import pytest

from pyg_kgrec import train_recommender
from pyg_kgrec.data import build_dataset, describe_dataset, load_dataset
from pyg_kgrec.errors import DataWarning, InputError
from tests.data.helper import build_catalogue, get_item_labels, get_named_triples, write_files


@pytest.mark.parametrize(
    "genres",
    [
        ["Action|Comedy", "Comedy", "Drama", ""],
        ["Action; comedy", "Comedy ", "Drama", "N/A"],
        ["Action, Comedy", "Comedy", "Drama", None],
        ["['Action', 'Comedy']", "['Comedy']", '["Drama"]', "[]"],
        [["Action", "Comedy"], ["Comedy"], ["Drama"], []],
        [["Action", "Comedy"], "Comedy", "Drama", np.nan],
    ],
)
def test_lists_become_one_triple_per_element(genres):
    data = build_catalogue({"Genres": genres})
    assert get_item_labels(data, "genres") == ["Action+Comedy", "Comedy", "Drama", ""]


def test_commas_inside_names_are_not_lists():
    authors = ["Austen, Jane", "Eliot, George", "Austen, Jane"]
    assert get_item_labels(build_catalogue({"author": authors}), "author") == authors


def test_list_separator_option():
    data = build_catalogue({"path": ["Home > Bath", "Home"]}, list_separator=">")
    assert get_item_labels(data, "path") == ["Bath+Home", "Home"]


@pytest.mark.parametrize(
    "prices", [[1, 2.5, 30, 1400, None], ["1", "2,5", "30 €", "1.400,0", "NA"]]
)
def test_numbers_become_bins(prices):
    labels = get_item_labels(build_catalogue({"price": prices}), "price")
    assert labels == ["1 to 2.5", "1 to 2.5", "30 to 1400", "30 to 1400", ""]


def test_dominant_number_has_its_own_bin():
    labels = get_item_labels(build_catalogue({"discount": [0] * 95 + [1, 2, 3, 4, 5]}), "discount")
    assert labels[0] == "0" and "0" not in labels[95:]


def test_dates_become_bins():
    dates = ["31/01/2020", "01/02/2020", "01/01/2023", "02/01/2023"]
    labels = get_item_labels(build_catalogue({"released": dates}), "released")
    assert labels[::2] == ["2020-01-31 to 2020-02-01", "2023-01-01 to 2023-01-02"]


def test_codes_are_not_binned():
    codes = ["1", "2", "3", "4"]
    data = build_catalogue(
        {"brandId": codes, "shelf": codes, "area": ["01", "02", "03", "04"]},
        category_columns=["shelf"],
    )
    assert get_item_labels(data, "brandid") == get_item_labels(data, "shelf") == codes
    assert get_item_labels(data, "area") == ["01", "02", "03", "04"]


def test_title_and_free_text_are_not_triples():
    data = build_catalogue(
        {
            "blurb": ["A sturdy mug for hot drinks", "A wide bowl for cold soup"],
            "Title": ["Mug", None],
            "colour": ["red", "blue"],
            "internal": ["x", "y"],
        },
        text_columns="colour",
        ignored_columns=["internal"],
    )
    assert data["item"].label.tolist() == ["Mug", ""]
    assert data["item"].text.tolist() == [
        "Mug. A sturdy mug for hot drinks. red",
        "A wide bowl for cold soup. blue",
    ]
    assert describe_dataset(data)["num_triples"] == 0


def test_identifier_column_is_reported_and_unused():
    data = build_catalogue({"url": [f"shop/{index}" for index in range(60)]})
    assert describe_dataset(data)["num_entities"] == 0
    assert data.read_report["columns"][0]["usage"] == "not used: no two items share a value"


def test_unknown_attribute_column_is_an_error():
    with pytest.raises(InputError, match="'colour'; found"):
        build_catalogue({"color": ["red"]}, ignored_columns=["colour"])


def test_user_and_item_attributes_are_separate():
    data = build_dataset(
        pd.DataFrame({"user_id": ["26"], "item_id": ["26"]}),
        items=pd.DataFrame({"item_id": ["26"], "country": ["NA"]}),
        users=pd.DataFrame({"user_id": ["26"], "country": ["NA"]}),
    )
    assert get_named_triples(data) == {
        ("item", "26", "country", "entity", "country:na"),
        ("user", "26", "user_country", "entity", "user_country:na"),
    }


def test_item_missing_from_catalogue_is_kept_and_counted():
    with pytest.warns(DataWarning) as records:
        data = build_dataset(
            pd.DataFrame({"user_id": "u", "item_id": ["a", "b"]}),
            pd.DataFrame({"item_id": ["a", "unsold"], "brand": "x"}),
        )
    assert data["item"].external_id.tolist() == ["a", "b", "unsold"]
    assert "lacks 1 of 3 items, such as 'b'" in str(records[0].message)


def test_csv_parquet_and_frames_are_equal(tmp_path):
    interactions = pd.DataFrame({"user_id": [1.0, 2.0, 2.0], "item_id": pd.Categorical([7, 7, 8])})
    items = pd.DataFrame(
        {
            "item_id": [7, 8, 9],
            "title": ["A", "B", "C"],
            "price": [1.5, 2.0, 1e6],
            "added": pd.to_datetime(["2020-01-02", "2021-03-04", "2022-05-06"]),
            "in_stock": [True, False, True],
        }
    )
    expected = build_dataset(interactions, items)
    assert expected["user"].external_id.tolist() == ["1", "2"]
    interactions.to_parquet(write_files(tmp_path / "parquet", {}) / "interactions.parquet")
    items[::-1].to_parquet(tmp_path / "parquet" / "items.parquet")
    files = {
        "interactions.csv": "user_id,item_id\n1,7\n2,7\n2,8\n",
        "items.tsv": pd.concat([items, items[:1]]).iloc[:, ::-1].to_csv(sep="\t", index=False),
    }
    for directory in (tmp_path / "parquet", write_files(tmp_path / "csv", files)):
        description = describe_dataset(load_dataset(directory))
        assert description["dataset_hash"] == describe_dataset(expected)["dataset_hash"]


def test_saved_row_index_is_not_an_attribute(tmp_path):
    files = {"interactions.csv": "user_id,item_id\nu,a\n", "items.csv": ",item_id,size\n0,a,S\n"}
    data = load_dataset(write_files(tmp_path, files))
    assert get_named_triples(data) == {("item", "a", "size", "entity", "size:s")}


def test_two_tables_train_and_recommend_an_unsold_item():
    interactions = pd.DataFrame({"user_id": list("uuuvvv"), "item_id": list("abcbcd")})
    items = pd.DataFrame({"item_id": [*"abcd", "unsold"], "brand": list("xxyyx")})
    recommender = train_recommender(build_dataset(interactions, items), "lightkg", max_epochs=2)
    assert set(recommender.recommend_items(["u"])["item_id"]) == {"d", "unsold"}
