"""The figures of one dataset. They use no pyplot, so the caller's matplotlib state is untouched."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report.details import get_validation_metric
from pyg_kgrec.benchmark.report.findings import get_main_metric
from pyg_kgrec.benchmark.report.summary import Group
from pyg_kgrec.benchmark.report.tables import remove_control_characters
from pyg_kgrec.benchmark.settings import BASELINE_MODEL

# Okabe and Ito's palette, which colour-blind readers can distinguish.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
MARKERS = "osD^vP"
MAX_PANEL_COLUMNS = 4
MIN_PLOTTED_SECONDS = 0.01
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.hashsalt": "pyg_kgrec",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "lines.markersize": 5,
}


class DatasetPlots:
    """Draws the `groups` of one dataset, with one colour and marker per model."""

    def __init__(self, manifest: Manifest, groups: Sequence[Group]) -> None:
        self.manifest, self.groups, self.metric = manifest, groups, get_main_metric(manifest)
        models = [model for model in manifest["models"] if model != BASELINE_MODEL]
        self.styles: dict[str, dict[str, Any]] = {
            model: {"color": color, "marker": marker}
            for model, color, marker in zip(
                models, itertools.cycle(COLORS), itertools.cycle(MARKERS), strict=False
            )
        }
        self.styles[BASELINE_MODEL] = {"color": "#777777", "marker": "x", "linestyle": "--"}

    def iterate_figures(self) -> Iterator[tuple[str, str, bytes]]:
        """Yield the name, the caption and the SVG of each figure that has data."""
        groups = [group for group in self.groups if any(row.runs for row in group.rows)]
        searched = [g for g in self.groups if any(row.state.best_trial for row in g.rows)]
        if len(groups) > 1:
            yield "sparsity", "Accuracy against sparsity", self._render(self._draw_sparsity, [None])
        if groups:
            yield "time", "Accuracy against training time", self._render(self._draw_time, groups)
        if searched:
            caption = "Search history: complete trials, and the best so far"
            yield "search", caption, self._render(self._draw_search, searched)

    def _render(self, draw_panel: Callable[[Axes, Any], list[str]], groups: Sequence[Any]) -> bytes:
        """Draw one panel per group. `draw_panel` returns the models for the legend."""
        num_columns = min(len(groups), MAX_PANEL_COLUMNS)
        num_rows = -(-len(groups) // num_columns)
        size = (min(3 + 3 * num_columns, 12), 3.8 if num_rows == 1 else 3.2 * num_rows)
        buffer = io.BytesIO()
        with mpl.rc_context(STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure = Figure(figsize=size, layout="constrained")
            models = set()
            for index, group in enumerate(groups, start=1):
                axes = figure.add_subplot(num_rows, num_columns, index)
                models.update(draw_panel(axes, group))
                if group is not None:
                    axes.set_title(f"train ratio {group.train_ratio}")
            labels = [model for model in self.styles if model in models]
            longest = max(map(len, labels), default=0)
            figure.legend(
                [Line2D([], [], **self.styles[model]) for model in labels],
                [remove_control_characters(label)[:60] for label in labels],
                loc="outside lower center",
                ncols=max(int(size[0] / (0.07 * longest + 0.6)), 1),
                frameon=False,
            )
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return buffer.getvalue()

    def _draw_sparsity(self, axes: Axes, _: None) -> list[str]:
        models = []
        for model, style in self.styles.items():
            points = [
                (group.train_ratio, mean, row.compute_deviation(self.metric) or 0.0)
                for group in self.groups
                if (row := group.find_row(model))
                and (mean := row.compute_mean(self.metric)) is not None
            ]
            if points:
                ratios, means, deviations = zip(*points, strict=True)
                axes.errorbar(ratios, means, deviations, capsize=2, **style)
                models.append(model)
        ticks = [group.train_ratio for group in self.groups]
        axes.set(xscale="log", xlabel="train ratio", ylabel=f"test {self.metric}")
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.minorticks_off()
        return models

    def _draw_time(self, axes: Axes, group: Group) -> list[str]:
        models, durations = [], []
        for row in group.rows:
            seconds, mean = row.compute_median_seconds(), row.compute_mean(self.metric)
            if seconds is None or mean is None:
                continue
            models.append(row.model)
            if row.model == BASELINE_MODEL:
                axes.axhline(mean, color=self.styles[row.model]["color"], linestyle="--")
            else:
                durations.append(max(seconds, MIN_PLOTTED_SECONDS))
                deviation = row.compute_deviation(self.metric)
                axes.errorbar(durations[-1], mean, deviation, capsize=2, **self.styles[row.model])
        axes.set(xscale="log", xlabel="fit time (s)", ylabel=f"test {self.metric}")
        axes.set_xlim(min(durations, default=1) / 2.5, max(durations, default=1) * 2.5)
        is_wide = max(durations, default=1) > 30 * min(durations, default=1)
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 3)))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        return models

    def _draw_search(self, axes: Axes, group: Group) -> list[str]:
        rows = [row for row in group.rows if row.state.best_trial]
        for row in rows:
            trials = [trial for trial in row.state.trials if trial.value is not None]
            numbers = [trial.index + 1 for trial in trials]
            values = [trial.value or 0.0 for trial in trials]
            style = self.styles[row.model]
            axes.plot(numbers, values, linewidth=0, markersize=3, alpha=0.45, **style)
            best_values = list(itertools.accumulate(values, max))
            last_number = row.state.trials[-1].index + 1
            axes.step(
                [*numbers, last_number], [*best_values, max(values)], style["color"], where="post"
            )
        metrics = sorted({get_validation_metric(self.manifest, row) for row in rows})
        axes.set(xlabel="trial", ylabel=f"validation {' or '.join(metrics)}")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        return [row.model for row in rows]
