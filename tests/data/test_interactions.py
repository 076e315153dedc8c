import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec.data import build_dataset, load_dataset, split_interactions
from pyg_kgrec.data.schema import INTERACTION_KEYS
from pyg_kgrec.errors import InputError
from tests.data.helper import get_pairs, write_files

PART_KEYS = INTERACTION_KEYS[:3]


def load_column(directory, column, values, **options):
    """Load one user's items 0, 1, ... from a semicolon-separated file with one more column."""
    rows = "".join(f"u;{index};{value}\n" for index, value in enumerate(values))
    write_files(directory, {"interactions.csv": f"user_id;item_id;{column}\n{rows}"})
    return load_dataset(directory, **options)


def get_items(data, key="edge_index"):
    return sorted(int(item_id) for _, item_id in get_pairs(data, key))


def test_label_zero_is_never_a_positive(tmp_path):
    data = load_column(tmp_path, "Label", ["1", "0", "TRUE", "false", "0.0", "-1", "", "2"])
    assert get_items(data) == [0, 2, 7]
    assert [entry["row_count"] for entry in data.read_report["dropped"]] == [1, 4]


def test_ratings_have_no_default_threshold(tmp_path):
    data = load_column(tmp_path, "rating", ["0", "1", "5"])
    assert get_items(data) == [0, 1, 2]
    assert data.read_report["min_rating"] is None
    assert "no threshold" in data.read_report["columns"][0]["usage"]


@pytest.mark.parametrize(
    "ratings",
    [
        ["3.5", "4", "4.5", ""],
        ["3,5", "4", "4,5", "n/a"],
        ["3,5", "1.000,5", "1 000", "-7"],
        ["$3.50", "$1,000.50", "4e0", "(5)"],
    ],
)
def test_rating_threshold(tmp_path, ratings):
    data = load_column(tmp_path, "stars", ratings, rating_column="stars", min_rating=4)
    assert get_items(data) == [1, 2]
    assert data.read_report["min_rating"] == 4


def test_ambiguous_number_needs_an_option(tmp_path):
    with pytest.raises(InputError, match=r"line 3: '1\.234'.*decimal_separator"):
        load_column(tmp_path, "rating", ["5", "1.234"], min_rating=4)
    for separator, expected in ((".", [0]), (",", [0, 1])):
        assert get_items(load_dataset(tmp_path, min_rating=4, decimal_separator=separator)) == (
            expected
        )


@pytest.mark.parametrize(
    ("column", "values", "options", "message"),
    [
        ("rating", ["5", "good"], {"min_rating": 4}, "line 3: 'good' in column 'rating'"),
        ("rating", ["1"], {"min_rating": 4}, "no interactions; rating is below 4"),
        ("score", ["1"], {"min_rating": 4}, "no column 'rating'"),
        ("rating", ["1"], {"min_ratings": 4}, "Did you mean 'min_rating'"),
        ("rating", ["1"], {"min_rating": float("nan")}, "finite number"),
        ("rating", ["1"], {"item_column": "user_id"}, "id columns must differ"),
        ("date", ["1", "", "3"], {"split_by_time": True}, "line 3: column 'date' is empty"),
        ("date", ["1", "1", "3"], {"split_by_time": True}, "3 distinct times"),
        ("date", ["2024-01-01", "2024-02-31"], {"split_by_time": True}, "line 3: '2024-02-31'"),
        ("date", ["01/01/2024", "01/02/2024"], {"split_by_time": True}, "line 3.*date_format"),
        ("date", ["13/01/2024", "01/13/2024"], {"split_by_time": True}, "line 3.*date_format"),
    ],
)
def test_invalid_values_are_located(tmp_path, column, values, options, message):
    with pytest.raises(InputError, match=message):
        load_column(tmp_path, column, values, **options)


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y-%m-%dT%H:%M:%S+02:00",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%m/%d/%y %I:%M %p",
        "%d.%m.%Y %H:%M",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
    ],
)
def test_date_spellings_give_one_split(tmp_path, date_format):
    dates = pd.date_range("2023-11-20", periods=10, freq="11D")[::-1].strftime(date_format)
    data = load_column(tmp_path, "Date", dates, split_by_time=True)
    assert [get_items(data, key) for key in PART_KEYS] == [list(range(2, 10)), [1], [0]]


def test_date_format_resolves_ambiguity(tmp_path):
    dates = ["01/03/2024", "02/02/2024", "03/01/2024"]
    for date_format, expected in (("%d/%m/%Y", [0]), ("%m/%d/%Y", [2])):
        data = load_column(tmp_path, "date", dates, split_by_time=True, date_format=date_format)
        assert get_items(data, "test_edge_index") == expected


@given(st.integers(0, 1000), st.booleans())
def test_split_by_time_never_trains_on_the_future(seed, is_per_user):
    rows = np.random.default_rng(seed).integers([4, 15, 30], size=(80, 3))
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    options = {"split_by_time_per_user" if is_per_user else "split_by_time": True}
    data = build_dataset(frame, **options)
    shuffled = build_dataset(frame.sample(frac=1, random_state=seed), **options)
    first_times = frame.groupby(["user_id", "item_id"])["timestamp"].min()
    parts = [get_pairs(split_interactions(data), key) for key in PART_KEYS]
    assert parts == [get_pairs(shuffled, key) for key in PART_KEYS]
    assert all(parts) and sum(map(len, parts)) == len(first_times)
    for user_ids in "0123" if is_per_user else ["0123"]:
        times = [
            time
            for part in parts
            for time in sorted(
                first_times[int(user), int(item)] for user, item in part if user in user_ids
            )
        ]
        assert times == sorted(times)


def test_repeated_pair_is_one_interaction_in_one_part():
    data = build_dataset(pd.DataFrame({"user_id": "u", "item_id": list("aaaaabc")}))
    assert data.read_report["dropped"][0]["row_count"] == 4
    parts = [get_pairs(split_interactions(data), key) for key in PART_KEYS]
    assert sorted(item_id for part in parts for _, item_id in part) == ["a", "b", "c"]
