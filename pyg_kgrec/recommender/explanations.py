"""Describe a model's paths in the user's own ids, labels and relation names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from pyg_kgrec.data.flatten import FlatGraph
from pyg_kgrec.data.schema import NODE_TYPES
from pyg_kgrec.nn.paths import SIMILARITY_RELATION, ScoredPath
from pyg_kgrec.recommender.vocabulary import Vocabulary

COLUMNS = ["rank", "contribution", "explanation", "path"]


class PathStep(NamedTuple):
    """A node of a path, and the relation that leads to it from the previous node or the user."""

    relation: str
    is_inverse: bool
    node_type: str
    node_id: str
    label: str


def describe_paths(
    paths: Sequence[ScoredPath], count: int, flat: FlatGraph, vocabularies: Mapping[str, Vocabulary]
) -> pd.DataFrame:
    """Return a row of `COLUMNS` for each of the first `count` paths with distinct sentences."""
    rows: dict[str, tuple] = {}
    for path in paths:
        steps = [
            _create_step(node, relation, flat, vocabularies)
            for node, relation in zip(path.nodes, path.relations, strict=True)
        ]
        sentence = _format_sentence(steps, path.relations, flat.sizes.num_relations)
        row = (len(rows) + 1, path.contribution, sentence, [step._asdict() for step in steps])
        rows.setdefault(sentence, row)
        if len(rows) == count:
            break
    return pd.DataFrame(rows.values(), columns=COLUMNS)


def _create_step(
    node: int, relation: int, flat: FlatGraph, vocabularies: Mapping[str, Vocabulary]
) -> PathStep:
    sizes = flat.sizes
    node_type = next(name for name in NODE_TYPES if node < sizes.get_node_slice(name).stop)
    index, vocabulary = node - sizes.get_node_slice(node_type).start, vocabularies[node_type]
    is_similarity = relation == SIMILARITY_RELATION
    return PathStep(
        "similar_to" if is_similarity else flat.relation_names[relation % sizes.num_relations],
        relation >= sizes.num_relations,
        node_type,
        vocabulary.ids[index].as_py(),
        vocabulary.get_labels([index])[0].as_py(),
    )


def _format_sentence(
    steps: Sequence[PathStep], relations: Sequence[int], inverse_offset: int
) -> str:
    """Return, for example, `You liked "X", which shares its director ("D") with "Y".`"""
    clauses: list[str] = []
    index = 0
    while index < len(steps):
        step, relation = steps[index], relations[index]
        is_person = index == 0 or steps[index - 1].node_type == "user"
        # A relation followed by its inverse is one clause.
        if (
            index + 1 < len(steps)
            and relations[index + 1] == relation + inverse_offset > inverse_offset
        ):
            verb = "share your" if index == 0 else f"shares {'their' if is_person else 'its'}"
            index += 1
            clause = f"{verb} {step.relation} ({_name_node(step)}) with {_name_node(steps[index])}"
        elif relation == 0:
            clause = f"liked {_name_node(step)}"
        elif relation == inverse_offset:
            clause = f"was also liked by {_name_node(step)}"
        elif relation == SIMILARITY_RELATION:
            clause = f"the model finds similar to {_name_node(step)}"
        elif step.is_inverse:
            clause = f"{'is' if clauses else 'are'} the {step.relation} of {_name_node(step)}"
        else:
            clause = f"{'has' if clauses else 'have'} {step.relation} {_name_node(step)}"
        subject = ("who" if is_person else "which") if clauses else "You"
        clauses.append(f"{subject} {clause}")
        index += 1
    return ", ".join(clauses) + "."


def _name_node(step: PathStep) -> str:
    # The sentence is for display to a user, so it never identifies another one.
    return "another user" if step.node_type == "user" else f'"{step.label}"'
