"""Tables of text, and their rendering as Markdown and LaTeX."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report.results import TESTED_METRICS, list_metrics
from pyg_kgrec.benchmark.report.summary import SIGNIFICANCE_LEVEL, Group, Row

MISSING_VALUE = "n/a"
BETTER_MARK, WORSE_MARK = "↑", "↓"
_LATEX_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    BETTER_MARK: r"$\uparrow$",
    WORSE_MARK: r"$\downarrow$",
}


class BestValue(str):
    """The text of a cell that is set in bold."""


@dataclass(frozen=True)
class Table:
    """Unescaped text. The first `num_label_columns` columns are names, and the others values."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_label_columns: int = 1


def format_number(value: float | None, specification: str = ".4f") -> str:
    return MISSING_VALUE if value is None else format(value, specification)


def describe_statistics(reference_model: str) -> str:
    return (
        f"Test metrics: mean ± standard deviation over seeds. {BETTER_MARK} and {WORSE_MARK}: "
        f"better and worse than {reference_model} at p < {SIGNIFICANCE_LEVEL} (paired t-test over "
        "users, Holm-corrected). Fit time: the median."
    )


def _format_score(row: Row, metric: str, best_mean: float) -> str:
    mean, deviation = row.compute_mean(metric), row.compute_deviation(metric)
    text = format_number(mean) + ("" if deviation is None else f" ± {deviation:.4f}")
    comparison = row.comparisons.get(metric)
    if comparison and comparison.adjusted_p_value < SIGNIFICANCE_LEVEL:
        text += f" {BETTER_MARK if comparison.difference > 0 else WORSE_MARK}"
    return BestValue(text) if mean and mean == best_mean else text


def _format_count(count: int, expected_count: int) -> str:
    return str(count) if count == expected_count else f"{count} of {expected_count}"


def create_result_table(manifest: Manifest, group: Group, metrics: Sequence[str] = ()) -> Table:
    metrics = metrics or list_metrics(manifest, TESTED_METRICS)
    best_means = {
        metric: max(row.compute_mean(metric) or 0.0 for row in group.rows) for metric in metrics
    }
    rows = [
        [
            row.model,
            row.recipe,
            row.device or MISSING_VALUE,
            *(_format_score(row, metric, best_means[metric]) for metric in metrics),
            format_number(row.compute_median_seconds(), ".2f"),
            _format_count(len(row.state.trials), row.state.cell.num_trials),
            _format_count(len(row.runs), row.state.cell.num_seeds),
        ]
        for row in group.rows
    ]
    title = f"{group.dataset}, {manifest['identity']['protocol']}, train ratio {group.train_ratio}"
    columns = ["model", "recipe", "device", *metrics, "fit (s)", "trials", "seeds"]
    return Table(title, columns, rows, num_label_columns=3)


def remove_control_characters(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", remove_control_characters(text))


def escape_latex(text: str) -> str:
    return remove_control_characters(text).translate(str.maketrans(_LATEX_REPLACEMENTS))


def _render_cells(table: Table, escape: Callable[[str], str], bold: str) -> list[list[str]]:
    """Return the header and the rows, with the cells of each column padded to one width."""
    rows = [
        [bold % escape(cell) if isinstance(cell, BestValue) else escape(cell) for cell in row]
        for row in (table.columns, *table.rows)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def render_text(table: Table) -> str:
    rows = _render_cells(table, remove_control_characters, "%s")
    lines = [remove_control_characters(table.title), *("  ".join(row).rstrip() for row in rows)]
    return "\n".join(lines)


def render_markdown(table: Table) -> str:
    header, *rows = _render_cells(table, escape_markdown, "**%s**")
    rule = ["-" * len(cell) for cell in header]
    lines = [f"| {' | '.join(row)} |" for row in (header, rule, *rows)]
    return "\n".join([f"### {escape_markdown(table.title)}", "", *lines])


def render_latex(table: Table, caption: str) -> str:
    header, *rows = (
        f"    {' & '.join(row)} \\\\" for row in _render_cells(table, escape_latex, r"\textbf{%s}")
    )
    return "\n".join(
        [
            r"\begin{table*}",
            r"  \centering\small",
            f"  \\caption{{{escape_latex(f'{table.title}. {caption}')}}}",
            f"  \\begin{{tabular}}{{{'l' * len(table.columns)}}}",
            *(r"    \toprule", header, r"    \midrule", *rows, r"    \bottomrule"),
            r"  \end{tabular}",
            r"\end{table*}",
        ]
    )
