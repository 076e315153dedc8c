"""What a reader must know beside the tables: losses to popularity, failures and pending work."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.report.summary import Group, Row
from pyg_kgrec.benchmark.settings import BASELINE_MODEL


def get_main_metric(manifest: Manifest) -> str:
    return f"recall@{manifest['top_k'][0]}"


def list_findings(manifest: Manifest, groups: Sequence[Group]) -> list[str]:
    findings = []
    states = [row.state for group in groups for row in group.rows]
    if pending_count := sum(state.num_pending_fits for state in states):
        findings.append(
            f"The study is unfinished: {pending_count} fits are pending. "
            "The benchmark command resumes it."
        )
    for name, entry in manifest["datasets"].items():
        if entry["identity"]["synthetic"]:
            findings.append(f"{name} is synthetic: its results say nothing about real data.")
    for group in groups:
        location = f"{group.dataset} at ratio {group.train_ratio}"
        findings += _iterate_losses(group, get_main_metric(manifest), location)
        for row in group.rows:
            findings += _iterate_failures(row, location)
    for label, entry in manifest["models"].items():
        if entry["identity"]["recipe"] == "external":
            findings.append(f"{label} was trained elsewhere; its search budget is not known.")
    return findings


def _iterate_losses(group: Group, metric: str, location: str) -> Iterator[str]:
    baseline = group.find_row(BASELINE_MODEL)
    baseline_mean = baseline.compute_mean(metric) if baseline else None
    for row in group.rows:
        mean = row.compute_mean(metric)
        if mean is not None and baseline_mean is not None and mean < baseline_mean:
            yield (
                f"{row.model} loses to popularity on {location}: "
                f"{metric} {mean:.4f} against {baseline_mean:.4f}."
            )


def _iterate_failures(row: Row, location: str) -> Iterator[str]:
    state = row.state
    for kind, errors in (
        ("trials", [trial.error for trial in state.trials]),
        ("final runs", [run.error for run in state.runs]),
    ):
        if causes := Counter(error.partition(":")[0] for error in errors if error):
            has_no_result = not row.runs and not state.num_pending_fits
            yield (
                f"{row.model} on {location}: {causes.total()} of {len(errors)} {kind} failed "
                f"({', '.join(causes)}){'; it has no result' if has_no_result else ''}."
            )
