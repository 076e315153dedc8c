"""report.html: one file, with no script and no external resource."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report import details
from pyg_kgrec.benchmark.report.diagnostic_tables import create_diagnostic_tables
from pyg_kgrec.benchmark.report.findings import get_main_metric
from pyg_kgrec.benchmark.report.plots import DatasetPlots
from pyg_kgrec.benchmark.report.results import METRICS, TESTED_METRICS, list_metrics
from pyg_kgrec.benchmark.report.summary import Group
from pyg_kgrec.benchmark.report.tables import (
    BestValue,
    Table,
    create_result_table,
    describe_statistics,
)
from pyg_kgrec.files import write_atomically


def _write_figures(
    manifest: Manifest, groups: Sequence[Group], directory: Path
) -> dict[str, list[tuple[str, str]]]:
    """Write each figure as a file, and return its caption and base64 content by dataset."""
    directory.mkdir(exist_ok=True)
    figures: dict[str, list[tuple[str, str]]] = {}
    for dataset in manifest["datasets"]:
        plots = DatasetPlots(manifest, [group for group in groups if group.dataset == dataset])
        figures[dataset] = []
        stem = re.sub(r"[^\w-]", "_", dataset)[:100]
        for name, caption, content in plots.iterate_figures():
            with write_atomically(directory / f"{stem}-{name}.svg") as path:
                path.write_bytes(content)
            figures[dataset].append((caption, base64.b64encode(content).decode()))
    return figures


def _create_provenance_tables(manifest: Manifest, groups: Sequence[Group]) -> list[Table]:
    counts = ("users", "items", "entities", "relations", "triples", "interactions")
    datasets = [
        [
            name,
            row["identity"]["dataset_hash"],
            *(f"{row['identity'][f'num_{c}']:,}" for c in counts),
        ]
        for name, row in manifest["datasets"].items()
    ]
    environments = {
        tuple(map(str, run.environment.values())): list(run.environment)
        for group in groups
        for row in group.rows
        for run in row.runs
    }
    settings = [[name, str(value)] for name, value in manifest["identity"].items() if value]
    tables = [
        Table("Settings", ["setting", "value"], settings, 2),
        Table("Datasets", ["dataset", "SHA-256", *counts], datasets, 2),
    ]
    if environments:
        columns = next(iter(environments.values()))
        tables.append(Table("Hardware and versions", columns, list(environments)))
    return tables


def render_page(
    manifest: Manifest,
    groups: Sequence[Group],
    findings: Sequence[str],
    reference_model: str,
    plot_directory: Path,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pyg_kgrec.benchmark.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["best_value"] = lambda value: isinstance(value, BestValue)
    return environment.get_template("report.html.jinja").render(
        manifest=manifest,
        groups=groups,
        findings=findings,
        reference_model=reference_model,
        statistics_caption=describe_statistics(reference_model),
        figures=_write_figures(manifest, groups, plot_directory),
        provenance_tables=_create_provenance_tables(manifest, groups),
        main_metric=get_main_metric(manifest),
        other_metrics=list_metrics(manifest, METRICS[len(TESTED_METRICS) :]),
        create_result_table=create_result_table,
        create_diagnostic_tables=create_diagnostic_tables,
        details=details,
    )
