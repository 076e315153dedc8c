import warnings

import pandas as pd

from pyg_kgrec.data import build_dataset, load_dataset
from pyg_kgrec.data.schema import INTERACTION_EDGE_TYPE, get_triples
from pyg_kgrec.errors import DataWarning


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def load_quietly(directory, **options):
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return load_dataset(directory, **options)


def build_catalogue(columns, **options):
    """Build a dataset with the items 0, 1, ... and the attribute `columns`."""
    items = pd.DataFrame(columns).rename_axis("item_id")
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return build_dataset(pd.DataFrame({"user_id": ["u"], "item_id": [0]}), items, **options)


def get_pairs(data, key="edge_index"):
    users, items = data[INTERACTION_EDGE_TYPE][key].tolist()
    return set(zip(data["user"].external_id[users], data["item"].external_id[items], strict=True))


def get_named_triples(data):
    """Return (head type, head id, relation, tail type, tail id) tuples."""
    return {
        (
            head_type,
            data[head_type].external_id[head],
            relation,
            tail_type,
            data[tail_type].external_id[tail],
        )
        for (head_type, relation, tail_type), edge_index in get_triples(data).items()
        for head, tail in edge_index.T.tolist()
    }


def get_item_labels(data, relation):
    """Return each item's sorted entity labels under `relation`, joined by `+`."""
    labels = [[] for _ in range(data["item"].num_nodes)]
    for item, entity in get_triples(data)["item", relation, "entity"].T.tolist():
        labels[item].append(data["entity"].label[entity])
    return ["+".join(sorted(item_labels)) for item_labels in labels]
