from unittest.mock import patch

import pyarrow as pa
from hypothesis import example, given
from hypothesis import strategies as st

from pyg_kgrec.data import vocabulary


@given(st.lists(st.lists(st.text("01aé", max_size=6))), st.sampled_from([1, 10**9]))
@example([["x", "", "a", "", "b", ""], ["", ""], []], 1)
def test_encoding_equals_a_sorted_set(columns, min_partitioned_rows):
    columns = [["a"], *columns]
    # Slicing gives each array an offset into its buffers.
    arrays = [pa.array(["skipped", *column], pa.string())[1:] for column in columns]
    with patch.multiple(vocabulary, MIN_PARTITIONED_ROWS=min_partitioned_rows, _SAMPLE_ROWS=1):
        ids, indices = vocabulary.encode_ids(arrays)
    expected = sorted(set().union(*columns), key=lambda text: (len(text.encode()), text.encode()))
    assert ids.to_pylist() == expected
    assert [ids.take(column_indices).to_pylist() for column_indices in indices] == columns
