import copy
import json
import pickle

import pandas as pd
import pytest

from pyg_kgrec.data import build_dataset, describe_dataset, load_dataset
from pyg_kgrec.errors import DataWarning, InputError
from tests.data.helper import get_named_triples, get_pairs, load_quietly, write_files

INTER_HEADER = "user_id:token\titem_id:token\n"
RECBOLE = {
    "a.train.inter": INTER_HEADER + "26\t26\n26\ttwin\nv\tunlinked\nv\tisolated\n",
    "a.test.inter": INTER_HEADER + "v\tcold\n26\t26\n",
    "a.link": "item_id:token\tentity_id:token\n26\te\ntwin\te\ncold\tc\nisolated\ti\nabsent\tz\n",
    "a.kg": "head_id:token\trelation_id:token\ttail_id:token\ne\tr.1\t26\nc\tr.1\te\nz\tr.1\t26\n",
}
KGAT = {"train.txt": "0 0 1\n1 1\n2\n", "test.txt": "0 2\n", "kg_final.txt": "0 0 3\n3 1 2\n"}
KGCN = {"ratings_final.txt": "0\t0\t1\n0\t1\t0\n", "kg_final.txt": "1\t0\t2\n"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lastfm", (1872, 3846, 17_350, 1907, 1916, 15_518)),
        ("book-crossing", (11_017, 9058, 18_751, 2164, 3729, 151_500)),
        ("ml-1m-dbpedia", (6038, 3498, 464_239, 54_698, 54_700, 193_089)),
        ("amazon-book-approx", (18_689, 4229, 226_045, 23_972, 25_595, 46_512)),
        ("alibaba-fashion", (114_737, 30_040, 1_380_510, 0, 400_583, 279_155)),
        ("ml-100k", (943, 1682, 100_000, 0, 0, 91_631)),
        ("lastfm-kgcn", (1872, 3846, 21_173, 0, 0, 15_518)),
    ],
)
def test_published_counts(shared_data_directory, name, expected):
    description = describe_dataset(load_quietly(shared_data_directory / name))
    parts = [f"{part}_interactions" for part in ("train", "validation", "test")]
    keys = ["users", "items", *parts, "triples"]
    assert tuple(description[f"num_{key}"] for key in keys) == expected


def test_links_merge_entities_into_items(tmp_path):
    with pytest.warns(DataWarning, match="2 of 5 items"):
        data = load_dataset(write_files(tmp_path, RECBOLE))
    assert set(data["item"].external_id) == {"26", "twin", "cold", "unlinked", "isolated"}
    assert get_named_triples(data) == {
        ("item", "26", "r.1", "entity", "26"),
        ("item", "twin", "r.1", "entity", "26"),
        ("item", "cold", "r.1", "item", "26"),
        ("item", "cold", "r.1", "item", "twin"),
        ("entity", "z", "r.1", "entity", "26"),
    }
    assert "26" in data["user"].external_id
    assert get_pairs(data, "test_edge_index") == {("v", "cold")}


def test_triples_without_links_name_items_by_id():
    data = build_dataset(
        pd.DataFrame({"user_id": "u", "item_id": ["a", "b"]}),
        triples=pd.DataFrame({"head": "a", "relation": ["sequel", "by "], "tail": ["b", "x"]}),
    )
    assert get_named_triples(data) == {
        ("item", "a", "sequel", "item", "b"),
        ("item", "a", "by", "entity", "x"),
    }


def test_recbole_columns_become_triples_only_without_a_kg(tmp_path):
    item_file = "item_id:token\tmovie_title:token_seq\tclass:token_seq\n26\tUp High\tFun Sad\n"
    files = {"a.inter": INTER_HEADER + "u\t26\n", "a.item": item_file}
    data = load_dataset(write_files(tmp_path / "without", files))
    assert data["entity"].label.tolist() == ["Fun", "Sad"]
    data = load_quietly(write_files(tmp_path / "with", RECBOLE | {"a.item": item_file}))
    assert describe_dataset(data)["num_triples"] == 5
    assert (data["item"].label[0], data["item"].text[0]) == ("Up High", "Up High. Fun Sad")


def test_kgat_layout(tmp_path):
    data = load_quietly(write_files(tmp_path, KGAT))
    assert get_pairs(data) == {("0", "0"), ("0", "1"), ("1", "1")}
    assert get_named_triples(data) == {
        ("item", "0", "0", "entity", "3"),
        ("entity", "3", "1", "item", "2"),
    }
    id_list = "org_id remap_id freebase_id\rA 0 m.a\rB 1 m.b\rC 2 m.c\r"
    data = load_quietly(write_files(tmp_path, {"item_list.txt": id_list}))
    assert get_pairs(data, "test_edge_index") == {("0", "C")}


@pytest.mark.parametrize("ratings", [KGCN["ratings_final.txt"], 'u,i,y\r\n"0",0,1.0\r\n0,1,0.0'])
def test_kgcn_layout(tmp_path, ratings):
    data = load_quietly(write_files(tmp_path, KGCN | {"ratings_final.txt": ratings}))
    assert get_pairs(data) == {("0", "0")}
    assert get_named_triples(data) == {("item", "1", "0", "entity", "2")}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"orders.csv": "a"}, "no interaction file.*found orders.csv"),
        (RECBOLE | {"a.link": None}, r"a\.link: no such file"),
        (RECBOLE | {"a.kg": None}, r"a\.kg: no such file"),
        (RECBOLE | {"a.test.inter": None}, r"a\.test\.inter: no such file"),
        (RECBOLE | {"b.kg": ""}, "a.kg and b.kg have the same role"),
        (RECBOLE | {"a.kg": RECBOLE["a.kg"] + "e\tr"}, r"a\.kg, line 5: expected 3 fields"),
        (KGAT | {"test.txt": None}, r"test\.txt: no such file"),
        (KGAT | {"train.txt": "0 1\n\n1 x\n"}, r"train\.txt, line 3: .*'x'"),
        (KGAT | {"kg_final.txt": "0 0 3\n3 1"}, r"kg_final\.txt, line 2: expected 3 fields"),
        (KGAT | {"item_list.txt": "A 0\nB 1\n"}, r"test\.txt, line 1: item_id 2 is not in"),
        ({"interactions.parquet": "PAR1"}, "not a readable Parquet file"),
    ],
)
def test_invalid_directory_names_the_file(tmp_path, files, message):
    write_files(tmp_path, {name: text for name, text in files.items() if text is not None})
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path)


def test_options_name_files_and_columns(tmp_path):
    files = {"orders.csv": "Customer,SKU\nu,a\n", "catalogue.csv": "SKU,Model\na,Mug\n"}
    options = {"user_column": "customer", "item_column": "sku", "interactions_file": "orders.csv"}
    write_files(tmp_path, files)
    data = load_dataset(tmp_path, items_file="catalogue.csv", title_column="model", **options)
    assert get_pairs(data) == {("u", "a")}
    assert data["item"].label.tolist() == ["Mug"]
    with pytest.raises(InputError, match=r"absent\.csv: no such file"):
        load_dataset(tmp_path, items_file="absent.csv", **options)


def test_unknown_name_suggests_the_closest():
    with pytest.raises(InputError, match="Did you mean 'lastfm'"):
        load_dataset("lastf")


def test_read_report_survives_pyg_operations(tmp_path):
    data = load_quietly(write_files(tmp_path, RECBOLE))
    expected = json.loads(json.dumps(data.read_report))
    assert data.validate()
    for other in (data.to("cpu"), copy.copy(data), data.clone(), pickle.loads(pickle.dumps(data))):
        assert other.read_report == expected
        assert describe_dataset(other) == describe_dataset(data)
