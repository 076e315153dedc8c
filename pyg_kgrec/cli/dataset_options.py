"""The reader options that every command with a DATASET argument shares."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

# Keyword of `load_dataset` -> (type, metavar, help).
_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "interactions_file": (str, "FILE", "Interaction table, if not interactions.csv."),
    "items_file": (str, "FILE", "Item table, if not items.csv."),
    "users_file": (str, "FILE", "User table, if not users.csv."),
    "triples_file": (str, "FILE", "Triple table, if not triples.csv."),
    "links_file": (str, "FILE", "Item-entity link table, if not links.csv."),
    "user_column": (str, "NAME", "User id column, if not user_id."),
    "item_column": (str, "NAME", "Item id column, if not item_id."),
    "rating_column": (str, "NAME", "Column that --min-rating filters, if not rating."),
    "label_column": (str, "NAME", "Column in which 0 marks a negative, if not label."),
    "time_column": (str, "NAME", "Column that --split-by-time sorts, if not timestamp."),
    "head_column": (str, "NAME", "Head column of the triples, if not head."),
    "relation_column": (str, "NAME", "Relation column of the triples, if not relation."),
    "tail_column": (str, "NAME", "Tail column of the triples, if not tail."),
    "entity_column": (str, "NAME", "Entity column of the links, if not entity_id."),
    "title_column": (str, "NAME", "Column with display names, if not title or name."),
    "text_columns": (list[str], "NAME", "Attribute column to read as free text. Repeatable."),
    "category_columns": (list[str], "NAME", "Attribute column to read as categories. Repeatable."),
    "ignored_columns": (list[str], "NAME", "Attribute column to skip. Repeatable."),
    "list_separator": (str, "TEXT", "Separator of list values such as Action|Comedy."),
    "min_rating": (float, "NUMBER", "Keep only the interactions rated at least this."),
    "split_by_time": (bool, None, "Hold out the latest interactions instead of random ones."),
    "split_by_time_per_user": (bool, None, "Hold out each user's latest interactions."),
    "date_format": (str, "FORMAT", "strptime format of dates, such as %d/%m/%Y."),
    "decimal_separator": (str, "CHARACTER", "Decimal separator of numbers: '.' or ','."),
}


def _create_parameter(name: str) -> inspect.Parameter:
    value_type, metavar, description = _OPTIONS[name]
    # A repeatable option takes one value at a time, so its flag is singular.
    flag = "--" + name.replace("_columns", "_column").replace("_", "-")
    option = typer.Option(
        flag, metavar=metavar, help=description, show_default=False, rich_help_panel="Dataset"
    )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[value_type | None, option],
    )


def add_dataset_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the `dataset_options` parameter of a typer command by the reader options.

    The command receives the options that were set as the keyword `dataset_options`, a dict for
    `load_dataset(dataset, **dataset_options)`.
    """

    @functools.wraps(command)
    def run_command(*arguments: Any, **keywords: Any) -> Any:
        values = {name: keywords.pop(name, None) for name in _OPTIONS}
        dataset_options = {name: value for name, value in values.items() if value is not None}
        return command(*arguments, dataset_options=dataset_options, **keywords)

    signature = inspect.signature(command, eval_str=True)
    parameters = [
        parameter for name, parameter in signature.parameters.items() if name != "dataset_options"
    ]
    parameters += map(_create_parameter, _OPTIONS)
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
