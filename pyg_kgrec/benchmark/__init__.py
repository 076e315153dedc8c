"""Studies: datasets x models x training ratios x search x seeds. See docs/benchmark.md."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_kgrec.benchmark.rankings import export_splits as export_splits
    from pyg_kgrec.benchmark.report.build import BenchmarkResult as BenchmarkResult
    from pyg_kgrec.benchmark.report.build import build_report as build_report
    from pyg_kgrec.benchmark.runner import run_benchmark as run_benchmark

# Lazy imports let the command line validate its settings without torch.
_MODULES = {
    "BenchmarkResult": "report.build",
    "build_report": "report.build",
    "export_splits": "rankings",
    "run_benchmark": "runner",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_MODULES[name]}:{name}")
