"""`build_report`: every output file, from the journal in the output directory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pyg_kgrec.benchmark.backends import JOURNAL_FILE
from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report import results, tables
from pyg_kgrec.benchmark.report.details import create_command
from pyg_kgrec.benchmark.report.diagnostic_tables import create_diagnostic_tables
from pyg_kgrec.benchmark.report.findings import get_main_metric, list_findings
from pyg_kgrec.benchmark.report.page import render_page
from pyg_kgrec.benchmark.report.summary import Group, summarize_states
from pyg_kgrec.benchmark.settings import find_label
from pyg_kgrec.benchmark.store import StudyLocation
from pyg_kgrec.errors import InputError
from pyg_kgrec.files import write_atomically

OUTPUT_FILES = (
    *("report.html", "results.csv", "results.md", "results.tex"),
    *("summary.csv", "user_metrics.parquet"),
)


@dataclass(frozen=True)
class BenchmarkResult:
    """A study's results. Printing it shows `table`.

    Attributes:
        output_directory: Holds the study and its report.
        results: The rows of results.csv, one per final run.
        summary: The rows of summary.csv, one per dataset, ratio and model.
        findings: Losses to popularity, failures and pending work, as sentences.
        table: The tables and findings as plain text.
    """

    output_directory: Path
    results: pd.DataFrame = field(repr=False)
    summary: pd.DataFrame = field(repr=False)
    findings: list[str]
    table: str = field(repr=False)

    def __str__(self) -> str:
        return self.table


def build_report(
    output_directory: str | Path, reference_model: str | None = None
) -> BenchmarkResult:
    """Write the report of the study in `output_directory`, which may be unfinished or running.

    `reference_model` replaces the study's own in the t-tests.
    """
    directory = Path(output_directory)
    message = f"{directory} holds no study: {JOURNAL_FILE} is missing or has no manifest."
    if not (directory / JOURNAL_FILE).is_file():
        raise InputError(message)
    with (
        StudyLocation(directory).open_stores() as (store, _),
        store.acquire_lock("output", blocking=True),
    ):
        if (manifest := store.read_manifest()) is None:
            raise InputError(message)
        reference_model = find_label(
            "reference model", reference_model or manifest["reference_model"], manifest["models"]
        )
        states = store.read_states(manifest)
        groups = summarize_states(manifest, states, reference_model)
        findings = list_findings(manifest, groups)
        summary_rows = _list_summary_rows(manifest, groups)
        results.write_results_file(store, directory)
        results.write_csv(directory / "summary.csv", list(summary_rows[0]), summary_rows)
        results.write_user_metrics(
            directory / "user_metrics.parquet", manifest, states, store.read_user_ids()
        )
        documents = _render_tables(manifest, groups, findings, reference_model)
        table = documents.pop("text")
        page = render_page(manifest, groups, findings, reference_model, directory / "plots")
        for name, text in {**documents, "report.html": page}.items():
            with write_atomically(directory / name) as path:
                path.write_text(f"{text}\n", encoding="utf-8")
    result_rows = results.list_result_rows(manifest, states)
    frame = pd.DataFrame(result_rows, columns=results.list_result_columns(manifest))
    return BenchmarkResult(directory, frame, pd.DataFrame(summary_rows), findings, table)


def _list_summary_rows(manifest: Manifest, groups: Sequence[Group]) -> list[dict[str, Any]]:
    summary_rows = []
    for group in groups:
        for row in group.rows:
            values: dict[str, Any] = {
                "dataset": group.dataset,
                "protocol": manifest["identity"]["protocol"],
                "model": row.model,
                "train_ratio": group.train_ratio,
                "recipe": row.recipe,
                "device": row.device,
                "num_trials": len(row.state.trials),
                "num_seeds": len(row.runs),
                "fit_seconds": row.compute_median_seconds(),
            }
            for metric in results.list_metrics(manifest, results.METRICS):
                values[metric] = row.compute_mean(metric)
                values[f"{metric}_std"] = row.compute_deviation(metric)
                if metric.startswith(results.TESTED_METRICS):
                    comparison = row.comparisons.get(metric)
                    values[f"{metric}_p_holm"] = comparison and comparison.adjusted_p_value
            summary_rows.append(values | {"command": create_command(manifest, row)})
    return summary_rows


def _render_tables(
    manifest: Manifest, groups: Sequence[Group], findings: Sequence[str], reference_model: str
) -> dict[str, str]:
    """Return the printed text, and the content of the Markdown and LaTeX files by file name."""
    caption = tables.describe_statistics(reference_model)
    result_tables = [tables.create_result_table(manifest, group) for group in groups]
    diagnostic_tables = [
        table
        for group in groups
        for table in create_diagnostic_tables(group, get_main_metric(manifest))
    ]
    text = [
        *map(tables.render_text, result_tables),
        "\n".join(map(tables.remove_control_characters, [caption, *findings])),
    ]
    markdown = [
        *map(tables.render_markdown, result_tables),
        tables.escape_markdown(caption),
        "\n".join(f"- {tables.escape_markdown(finding)}" for finding in findings),
        *map(tables.render_markdown, diagnostic_tables),
    ]
    latex = [
        r"% Needs \usepackage{booktabs}.",
        *(tables.render_latex(table, caption) for table in result_tables),
        *(tables.render_latex(table, "Means over seeds.") for table in diagnostic_tables),
    ]
    return {
        name: "\n\n".join(filter(None, blocks))
        for name, blocks in (("text", text), ("results.md", markdown), ("results.tex", latex))
    }
