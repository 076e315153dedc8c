import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec.data import describe_dataset, limits, load_dataset
from pyg_kgrec.data.delimited import read_utf8
from pyg_kgrec.errors import DataWarning, InputError
from tests.data.helper import get_pairs, write_files

CLEAN = "user_id,item_id\nZoë,007\nZoë,7\nNA,null\nNA,1e3\n"
EXPECTED_PAIRS = {("Zoë", "007"), ("Zoë", "7"), ("NA", "null"), ("NA", "1e3")}
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
VARIANTS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "cp1252": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "header case": CLEAN.replace(HEADER, " User ID ,itemId\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n,,,\n"),
    "title": 'Orders, "2024\nsep=,\n\n' + CLEAN,
    "repeated rows": CLEAN + ROWS[0] * 4,
    "repeated header": CLEAN + CLEAN,
    "row order": HEADER + "".join(reversed(ROWS)),
    "column order": re.sub(r"(.+),(.+)", r"\2,\1", CLEAN),
    "quotes": re.sub(r"(.+),(.+)", r'"\1","\2"', CLEAN),
    "spaces after delimiters": CLEAN.replace(",", ", "),
    "spaces before quotes": re.sub(r"(.+),(.+)", r'"\1", "\2"', CLEAN),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_equals_clean_file(tmp_path, variant):
    clean = load_dataset(write_files(tmp_path / "clean", {"interactions.csv": CLEAN}))
    data = load_dataset(write_files(tmp_path / "variant", {"Interactions.CSV": VARIANTS[variant]}))
    assert get_pairs(data) == EXPECTED_PAIRS
    assert describe_dataset(data)["dataset_hash"] == describe_dataset(clean)["dataset_hash"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "interactions.csv: the file is empty"),
        (HEADER, "interactions.csv: no interactions"),
        ("Title\nuser_id,product\na,b\n", "line 2: no column 'item_id'; found 'user_id', 'prod"),
        (HEADER + "a,b\n\nc", "line 4: expected 2 fields as in the header, found 1"),
        (HEADER + '"a\nb",c\nd,e,f\n', "line 4: expected 2 fields as in the header, found 3"),
        (HEADER + 'a,b\nc,"d\ne,f\n', "line 3: unclosed or misplaced quote"),
        (HEADER + "a,b\nc,", "line 3: the file is truncated"),
        ("user_id,item_id,User ID\na,b,c\n", "all match 'user_id'"),
        ("user_id,item_id,item_id\na,b,c\n", "line 1: the column 'item_id' is repeated"),
        (b"PK\x03\x04\x00\x00\x81", "not a text file"),
    ],
)
def test_invalid_file_is_located(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, {"interactions.csv": content}))


def test_row_without_id_is_dropped_and_located(tmp_path):
    write_files(tmp_path, {"interactions.csv": "Title\n" + HEADER + "\n,\na,b\n,c\n"})
    with pytest.warns(DataWarning, match="line 6: user_id or item_id is empty"):
        assert get_pairs(load_dataset(tmp_path)) == {("a", "b")}


def test_ids_that_differ_in_padding_stay_distinct(tmp_path):
    write_files(tmp_path, {"interactions.csv": HEADER + "a,b\na,b \n"})
    with pytest.warns(DataWarning, match="whitespace"):
        assert get_pairs(load_dataset(tmp_path)) == {("a", "b"), ("a", "b ")}


def test_tsv_with_literal_quotes(tmp_path):
    write_files(tmp_path, {"interactions.tsv": 'user_id\titem_id\na\t"Odd" Al\nb\t12"\n'})
    assert get_pairs(load_dataset(tmp_path)) == {("a", '"Odd" Al'), ("b", '12"')}


def test_single_column_catalogue_adds_items(tmp_path):
    files = {"interactions.csv": HEADER + "a,b\n", "items.csv": "item_id\nb\nii\nTotal\n"}
    assert load_dataset(write_files(tmp_path, files))["item"].external_id.tolist() == ["b", "ii"]


def test_file_above_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="exceeds the limit"):
        load_dataset(write_files(tmp_path, {"interactions.csv": CLEAN}))


IDS = st.text('ab07 ,;\t"\né日', min_size=1, max_size=5).filter(str.strip)


@pytest.mark.filterwarnings("ignore::pyg_kgrec.errors.DataWarning")
@given(st.lists(st.tuples(IDS, IDS), min_size=1), st.sampled_from(",;\t"))
def test_ids_are_returned_as_written(tmp_path_factory, pairs, delimiter):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([("user_id", "item_id"), *pairs])
    directory = write_files(tmp_path_factory.mktemp("csv"), {"interactions.csv": stream.getvalue()})
    assert get_pairs(load_dataset(directory)) == set(pairs)


@given(st.text("aéü€©½µ°1,\n", max_size=60), st.sampled_from(["utf-8", "utf-16", "cp1252"]))
def test_decoding_is_exact(tmp_path_factory, text, encoding):
    text = f"{HEADER}é,{text}"
    directory = write_files(tmp_path_factory.mktemp("text"), {"file": text.encode(encoding)})
    assert read_utf8(directory / "file").decode() == text
