import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pyg_kgrec import load_dataset
from pyg_kgrec.benchmark import build_report
from pyg_kgrec.benchmark.progress import estimate_remaining_seconds
from pyg_kgrec.benchmark.records import Cell, CellState, TrialRecord
from pyg_kgrec.benchmark.report.summary import adjust_p_values, compute_paired_p_value
from pyg_kgrec.benchmark.report.tables import escape_latex
from pyg_kgrec.data import INTERACTION_EDGE_TYPE, split_interactions
from pyg_kgrec.errors import InputError
from tests.benchmark.helper import read_state, run_study, write_dataset
from tests.benchmark.models import InvertedPopularity, LoggedModel

VERSION_1_STUDY = Path(__file__).with_name("study_version_1")


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_complete_and_rebuilds_from_the_journal_alone():
    parameters = dict(mpl.rcParams)
    result = run_study(
        models=[LoggedModel, InvertedPopularity], train_ratios=[0.8, 0.4], num_trials=8
    )
    assert dict(mpl.rcParams) == parameters
    page = ParsedPage("output/report.html")
    assert all(link.startswith(("#", "data:image/svg")) for link in page.links)
    assert sum(link.startswith("data:") for link in page.links) == 3
    for text in (
        "InvertedPopularity loses to popularity on shop at ratio 0.8",
        "Parameter importance (PED-ANOVA)",
        "pyg-kgrec train shop --model",
        result.results.dataset_hash[0],
        "torch_geometric",
    ):
        assert text in page.text
    assert "LoggedModel loses to popularity on shop at ratio 0.8" not in page.text

    shutil.rmtree("shop")
    Path("copy").mkdir()
    shutil.copy("output/study.jsonl", "copy")
    build_report("copy")
    for name in ("results.csv", "summary.csv", "results.md", "results.tex", "report.html"):
        assert Path("copy", name).read_text() == Path("output", name).read_text()


def test_statistics_equal_scipy_on_the_saved_user_metrics(without_plots):
    result = run_study(models=[LoggedModel, InvertedPopularity], train_ratios=[0.6], num_seeds=3)
    users = pd.read_parquet("output/user_metrics.parquet")
    means = users.groupby(["model", "user_id"])["ndcg@10"].mean()
    p_values = {
        model: scipy.stats.ttest_rel(means[model], means["popularity"]).pvalue
        for model in ("LoggedModel", "InvertedPopularity")
    }
    lower, higher = sorted(p_values, key=p_values.get)
    summary = result.summary.set_index("model")
    assert summary["ndcg@10_p_holm"][lower] == pytest.approx(2 * p_values[lower])
    expected = max(2 * p_values[lower], p_values[higher])
    assert summary["ndcg@10_p_holm"][higher] == pytest.approx(expected)
    seeds = users.groupby(["model", "seed"])["ndcg@10"].mean()["LoggedModel"]
    assert summary["ndcg@10"]["LoggedModel"] == pytest.approx(seeds.mean())
    assert summary["ndcg@10_std"]["LoggedModel"] == pytest.approx(seeds.std())
    assert re.search("LoggedModel.*↑", result.table)
    assert re.search("\npopularity.*↓", build_report("output", "loggedmodel").table)


def test_holm_correction_and_degenerate_samples():
    assert adjust_p_values([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert adjust_p_values([0.9, 0.8]) == [1, 1] and adjust_p_values([]) == []
    assert compute_paired_p_value(np.zeros(5)) == compute_paired_p_value(np.ones(1)) == 1
    assert compute_paired_p_value(np.ones(5)) == 0


def test_names_stay_text_in_every_format():
    name = r"=1+1 <script>&_$\x$%|"
    dataset = write_dataset(Path(name), relation="<img src=x>")
    variant = {"model": "lightkg", "label": f"_{name}", "hyperparameters": {"max_epochs": 1}}
    run_study(dataset, [variant], num_trials=0, num_seeds=1, diagnostics=True)
    page = ParsedPage("output/report.html")
    assert f"_{name}" in page.text and "<img src=x> (inverse)" in page.text
    assert "script" not in page.tags and "x" not in page.links
    for file_name in ("results.csv", "summary.csv"):
        assert set(pd.read_csv(f"output/{file_name}").dataset) == {f"'{name}"}
    assert r"\_=1+1 \<script\>\&\_\$\\x\$%\|" in Path("output/results.md").read_text()
    latex = r"\_=1+1 \textless{}script\textgreater{}\&\_\$\textbackslash{}x\$\%\textbar{}"
    assert latex in Path("output/results.tex").read_text()


@given(st.text(r"a\{}$&#^_%~[]" + "\n"))
def test_escaped_latex_has_no_active_character(text):
    remainder = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[][]\}", "", escape_latex(text))
    assert set(remainder) <= {"a", " "}


def test_diagnostics_of_lightgcn_equal_its_normalization(without_plots):
    models = ["lightkg", "lightgcn", "kgat"]
    run_study(
        models=models,
        num_trials=0,
        num_seeds=1,
        diagnostics=True,
        hyperparameters={"max_epochs": 1},
    )
    diagnostics = {model: read_state(model).runs[0].diagnostics for model in models}
    rows = pd.DataFrame(load_training_rows(), columns=["user", "item"])
    degrees = [rows.groupby(name)[name].transform("size") for name in rows]
    coefficients = (degrees[0] * degrees[1]) ** -0.5
    assert diagnostics["lightgcn"]["coefficient_variance"] == pytest.approx(
        coefficients.var(ddof=0), rel=1e-4
    )
    assert diagnostics["kgat"]["coefficient_variance"] > 0
    assert [name for name, _ in diagnostics["lightkg"]["relation_scalars"]] == [
        "interacts", "genre", "interacts (inverse)", "genre (inverse)",
    ]  # fmt: skip
    assert "with complexity, over 3 models" in Path("output/results.md").read_text()


def load_training_rows():
    split = split_interactions(load_dataset("shop"))
    return split[INTERACTION_EDGE_TYPE].edge_index.T.numpy()


def test_a_version_1_study_opens(without_plots):
    shutil.copytree(VERSION_1_STUDY, "stored")
    results = build_report("stored").results
    expected = pd.read_csv(VERSION_1_STUDY / "results.csv")
    columns = ["model", "seed", "num_trials", "recall@10", "hyperparameters"]
    pd.testing.assert_frame_equal(results[columns], expected[columns])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version":1', '"format_version":2', "format version 2"),
        ('{"op_code":4', '{"op_code"', "corrupt"),
    ],
)
def test_a_newer_or_corrupt_study_is_refused(old, new, message):
    Path("study.jsonl").write_text((VERSION_1_STUDY / "study.jsonl").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        build_report(".")


def test_the_time_left_uses_the_cell_then_the_model_then_all_fits():
    def create_state(model, train_ratio, *seconds):
        trials = [TrialRecord(i, {}, "complete", value, 0.1) for i, value in enumerate(seconds)]
        return CellState(Cell("shop", model, train_ratio, 3, 1), trials, [], "")

    states = [
        create_state("slow", 0.8, 10, 20),
        create_state("slow", 0.1),
        create_state("fast", 0.8, 3),
        create_state("new", 0.8),
    ]
    assert estimate_remaining_seconds(states) == 2 * 15 + 4 * 15 + 3 * 3 + 4 * 11
    assert estimate_remaining_seconds(states[-1:]) is None
