"""The human-readable output of `train`."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyg_kgrec.cli.tables import escape_control_characters, format_table


def format_result(result: Mapping[str, Any]) -> str:
    """Format `Recommender.result`, with the `load_seconds` and `output_file` of the command."""
    dataset = result["dataset"]
    origin = " (synthetic data)" if dataset["synthetic"] else ""
    lines = [
        f"{result['model']} on {escape_control_characters(dataset['name'])}{origin}: "
        f"{dataset['num_users']:,} users, {dataset['num_items']:,} items, "
        f"{dataset['num_interactions']:,} interactions, {dataset['num_triples']:,} triples",
        f"recipe {result['recipe']}, protocol {result['protocol']}, "
        f"train ratio {result['train_ratio']:g}, seed {result['seed']}, device {result['device']}",
    ]
    hyperparameters = result["hyperparameters"]
    if "omitted_members" in hyperparameters:
        lines.append(f"Members: {', '.join(hyperparameters['members'])}.")
        omitted_members = hyperparameters["omitted_members"].items()
        lines += [f"Omitted {name}: {reason}." for name, reason in omitted_members]
    if result["min_rating"] is not None:
        lines.append(f"Only rows rated at least {result['min_rating']:g} are interactions.")
    if "new_user_method" in result:
        lines.append(f"New users are {result['new_user_method']}.")
    if (warm_start := result.get("warm_start")) and warm_start["is_split_redrawn"]:
        lines.append(
            f"Warm start: the metrics use {warm_start['num_validation_interactions']:,} validation "
            f"and {warm_start['num_test_interactions']:,} test rows that the earlier model never "
            "trained on."
        )
    lines += ["", *_format_metrics(result), ""]
    if analyses := result.get("analyses"):
        lines += _format_analyses(analyses)

    epochs = f" (best epoch {result['best_epoch']} of {result['num_epochs']})"
    lines.append(
        f"Loaded in {result['load_seconds']:.2f} s, fitted in {result['fit_seconds']:.2f} s"
        f"{epochs if result['num_epochs'] else ''}."
    )
    if result["is_interrupted"]:
        lines.append("Interrupted: this is the best model so far.")
    if "output_file" in result:
        rows = "refitted on all interactions" if result["is_refitted"] else "without a refit"
        lines.append(f"Saved {result['output_file']}, {rows}.")
    return "\n".join(lines)


def _format_metrics(result: Mapping[str, Any]) -> list[str]:
    columns = {part: result[part] for part in ("validation", "test") if result[part]}
    if not columns:
        return ["No rows are held out, so there are no metrics."]
    part, metrics = list(columns.items())[-1]
    baseline = result["popularity"][part]
    if result["model"] != "popularity":
        columns[f"popularity ({part})"] = baseline
    rows = [
        {"metric": name, **{heading: values[name] for heading, values in columns.items()}}
        for name in metrics
    ]
    lines = _format_rows(rows)
    losses = [name for name in metrics if metrics[name] < baseline[name] and "coverage" not in name]
    if losses:
        lines += ["", f"{result['model']} is worse than popularity on {part} {', '.join(losses)}."]
    return lines


def _format_analyses(analyses: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, values in analyses.items():
        if name == "sampled_i_ndcg":
            lines += [f"Test I-NDCG (sampled; not comparable): {_format_value(values)}", ""]
        else:
            lines += [f"Test, {name.replace('_', ' ')}", *_format_rows(values), ""]
    return lines


def _format_rows(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    columns = [[key, *(_format_value(row[key]) for row in rows)] for key in rows[0]]
    alignments = "".join("<" if isinstance(value, str) else ">" for value in rows[0].values())
    return [f"  {line}" for line in format_table(columns, alignments)]


def _format_value(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.4f}" if isinstance(value, float) else str(value)
