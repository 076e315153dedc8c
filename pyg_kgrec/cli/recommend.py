"""The `recommend` command."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pyg_kgrec.cli.options import DeviceOption, JsonOption
from pyg_kgrec.cli.tables import escape_control_characters, escape_formula, format_table
from pyg_kgrec.errors import InputError
from pyg_kgrec.registry import validate_model_name

if TYPE_CHECKING:
    from pandas import DataFrame

    from pyg_kgrec.recommender import Recommender

NEW_USER_ID = "new"
EXPLAINED_BATCH_ROWS = 200  # An explanation is far larger and slower than a ranked row.


def _create_ids_option(flag: str, description: str) -> Any:
    return typer.Option(flag, metavar="ID", help=f"{description}; repeatable.")


def recommend_command(
    model_file: Annotated[
        Path, typer.Argument(metavar="MODEL_FILE", help="From `train --output-file`.")
    ],
    user_ids: Annotated[list[str] | None, _create_ids_option("--user-id", "A known user")] = None,
    history: Annotated[
        list[str] | None, _create_ids_option("--history-item-id", "An item of one new user")
    ] = None,
    all_users: Annotated[bool, typer.Option("--all-users", help="Serve all known users.")] = False,
    top_k: Annotated[int, typer.Option(min=1, metavar="K", help="Items per user.")] = 10,
    candidates: Annotated[
        list[str] | None, _create_ids_option("--candidate-item-id", "Rank only these items")
    ] = None,
    excluded: Annotated[
        list[str] | None, _create_ids_option("--excluded-item-id", "Never return this item")
    ] = None,
    exclude_seen: Annotated[
        bool, typer.Option("--exclude-seen/--include-seen", help="Omit the user's own items.")
    ] = True,
    unknown_users: Annotated[
        Literal["popular", "skip", "error"], typer.Option(help="What an unknown --user-id gets.")
    ] = "popular",
    explain: Annotated[bool, typer.Option("--explain", help="Add each item's paths.")] = False,
    model: Annotated[
        str | None, typer.Option(metavar="FILE.py:CLASS", help="The class of your own model.")
    ] = None,
    device: DeviceOption = None,
    as_json: JsonOption = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the result as CSV.")] = False,
) -> None:
    """Recommend items from a saved model, to known users or for a new user's history."""
    if sum(map(bool, (user_ids, history, all_users))) != 1:
        raise InputError("Pass exactly one of --user-id, --history-item-id and --all-users.")
    if as_json and as_csv:
        raise InputError("Pass at most one of --json and --csv.")
    if model is not None:
        validate_model_name(model)
    if not model_file.expanduser().exists():
        raise InputError(f"The model file {model_file} does not exist.")

    from pyg_kgrec.recommender import load_recommender

    recommender = load_recommender(model_file, model, device=device)
    frames: Iterable[DataFrame] = recommender.iterate_recommendations(
        user_ids or None,
        top_k,
        user_histories={NEW_USER_ID: history} if history else None,
        candidate_item_ids=candidates or None,
        excluded_item_ids=excluded or None,
        exclude_seen=exclude_seen,
        unknown_users=unknown_users,
    )
    if explain:
        frames = (
            frame[start : start + EXPLAINED_BATCH_ROWS]
            for frame in frames
            for start in range(0, max(len(frame), 1), EXPLAINED_BATCH_ROWS)
        )
    frames = (_add_details(recommender, frame, explain, history) for frame in frames)
    write_frames = _write_json if as_json else _write_csv if as_csv else _write_table
    write_frames(frames)


def _add_details(
    recommender: "Recommender", frame: "DataFrame", explain: bool, history: list[str] | None
) -> "DataFrame":
    users, items = recommender.vocabularies["user"], recommender.vocabularies["item"]
    if items.labels is not None:
        frame["item_label"] = recommender.get_item_labels(frame["item_id"])
    if explain:
        # An unknown user was served by popularity, which is the explanation of an empty history.
        is_known = users.find_indices(frame["user_id"].tolist()) >= 0
        if history:
            history = [value for value in history if items.find_indices([value])[0] >= 0]
        frame["explanations"] = [
            recommender.explain_recommendation(
                user_id, item_id, history_item_ids=history or (None if is_known_user else [])
            ).to_dict("records")
            for user_id, item_id, is_known_user in zip(
                frame["user_id"], frame["item_id"], is_known, strict=True
            )
        ]
    return frame


def _write_json(frames: Iterable["DataFrame"]) -> None:
    separator = "[\n"
    for frame in frames:
        if len(frame):
            lines = frame.to_json(orient="records", lines=True, double_precision=15)
            sys.stdout.write(separator + lines.rstrip("\n").replace("\n", ",\n"))
            separator = ",\n"
    print("[]" if separator == "[\n" else "\n]")


def _write_csv(frames: Iterable["DataFrame"]) -> None:
    for index, frame in enumerate(frames):
        if "explanations" in frame:
            frame["explanations"] = [
                " ".join(path["explanation"] for path in paths) for paths in frame["explanations"]
            ]
        for name in frame.columns.drop(["rank", "score"]):
            frame[name] = frame[name].map({x: escape_formula(x) for x in frame[name].unique()})
        # With CRLF as the terminator, the writer quotes both characters inside a cell.
        text = frame.to_csv(index=False, header=index == 0, lineterminator="\r\n")
        sys.stdout.buffer.write(text.encode())


def _write_table(frames: Iterable["DataFrame"]) -> None:
    for index, frame in enumerate(frames):
        explanations = frame.pop("explanations") if "explanations" in frame else None
        frame["rank"] = frame["rank"].astype(str)
        frame["score"] = frame["score"].map("{:.4f}".format)
        columns = [[name, *frame[name].tolist()] for name in frame]
        header, *lines = format_table(columns, "<><><"[: len(columns)])
        if explanations is not None:
            lines = [
                f"{line}\n{_format_paths(paths)}"
                for line, paths in zip(lines, explanations, strict=True)
            ]
        print("\n".join(lines if index else [header, *lines]))


def _format_paths(paths: list[dict[str, Any]]) -> str:
    lines = [f"{path['contribution']:+.4f}  {path['explanation']}" for path in paths]
    lines = lines or ["No path from this user raises the score."]
    return "\n".join(f"    {escape_control_characters(line)}" for line in lines)
