import pandas as pd
import pytest

from pyg_kgrec.data import build_dataset, export_split, split_interactions
from pyg_kgrec.data.schema import get_interaction_parts
from pyg_kgrec.errors import DataWarning, InputError
from tests.data.helper import get_named_triples, get_pairs, load_quietly

pytestmark = pytest.mark.filterwarnings("ignore::pyg_kgrec.errors.DataWarning")

IDS = ["007", "7", "a b", " a", "t\tb", '"q', 'a"b', "n\nl", "c\rr", "é%20", "NA", "item:7"]


@pytest.fixture(params=[True, False], ids=["kg", "no kg"])
def data(request):
    pairs = [(user, item) for index, user in enumerate(IDS) for item in IDS[index % 5 :]]
    triples = pd.DataFrame({"head": IDS, "relation": 'is "a"\tb', "tail": ["7", "item:007"] * 6})
    return build_dataset(
        pd.DataFrame(pairs, columns=["user_id", "item_id"]),
        items=pd.DataFrame({"item_id": [*IDS, "cold"]}),
        users=pd.DataFrame({"user_id": [*IDS, "cold"]}),
        triples=triples if request.param else None,
    )


@pytest.mark.parametrize("protocol", ["transductive", "new-users", "new-items"])
def test_export_reads_back(tmp_path, data, protocol):
    export_split(split_interactions(data, "new-users"), tmp_path)
    split = split_interactions(data, protocol, train_ratio=0.4)
    for directory in export_split(split, tmp_path).values():
        loaded = load_quietly(directory)
        assert get_interaction_parts(loaded).keys() == get_interaction_parts(split).keys()
        for key in get_interaction_parts(split):
            assert get_pairs(loaded, key) == get_pairs(split, key)
        assert get_named_triples(loaded) == get_named_triples(split)
        for node_type in ("user", "item"):
            assert loaded[node_type].external_id.tolist() == split[node_type].external_id.tolist()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kgat", "recbole"]


def test_user_triples_are_omitted_with_a_warning(tmp_path):
    frame = pd.DataFrame({"user_id": ["u"], "item_id": ["a"]})
    data = build_dataset(frame, users=pd.DataFrame({"user_id": ["u"], "city": ["Oslo"]}))
    with pytest.warns(DataWarning, match="user_city"):
        directories = export_split(data, tmp_path)
    assert get_named_triples(load_quietly(directories["kgat"])) == set()


def test_unwritable_directory_is_an_input_error(tmp_path, data):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot write"):
        export_split(data, tmp_path / "file")
