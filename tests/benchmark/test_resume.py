import shutil
from pathlib import Path

import pandas as pd
import pytest

from pyg_kgrec.benchmark import build_report, fits
from pyg_kgrec.errors import InputError
from tests.benchmark.helper import (
    LOGGED_MODEL,
    MODELS_FILE,
    read_fits,
    read_state,
    run_study,
    start_blocked_command,
    write_dataset,
)
from tests.benchmark.models import InvertedPopularity

pytestmark = pytest.mark.usefixtures("without_plots")
COMPARED_COLUMNS = ["model", "seed", "num_trials", "recall@10", "ndcg@10", "hyperparameters"]


def test_a_killed_command_resumes_to_the_uninterrupted_result():
    options = ["--num-trials", "12", "--num-seeds", "2", "--output-directory", "output"]
    process = start_blocked_command(8, *options)
    try:
        assert "unfinished: 9 fits are pending" in build_report("output").table
    finally:
        process.kill()
    assert "left" in process.communicate()[1]
    resumed = run_study(num_trials=12)
    assert len(read_fits()) == 12 + 2 + 1
    assert len({fit[1:3] for fit in read_fits()}) == 12
    expected = run_study(num_trials=12, output_directory="uninterrupted")
    pd.testing.assert_frame_equal(
        resumed.results[COMPARED_COLUMNS], expected.results[COMPARED_COLUMNS]
    )


def test_a_journal_cut_inside_of_any_write_resumes():
    expected = run_study(num_trials=2, num_seeds=1).results[COMPARED_COLUMNS]
    lines = Path("output/study.jsonl").read_bytes().splitlines(keepends=True)
    for index, line in enumerate(lines):
        complete_lines = b"".join(lines[:index])
        Path("output/study.jsonl").write_bytes(complete_lines + line[: len(line) // 2])
        Path("fits.jsonl").unlink(missing_ok=True)
        result = run_study(num_trials=2, num_seeds=1)
        pd.testing.assert_frame_equal(result.results[COMPARED_COLUMNS], expected)
        stored_count = complete_lines.count(b'"point"')
        stored_count += complete_lines.count(b'"summary":{"model":"LoggedModel"')
        assert len(read_fits()) == 3 - stored_count


def test_more_trials_seeds_and_models_extend_a_study():
    run_study(num_trials=2)
    run_study(num_trials=2)
    assert len(read_fits()) == 2 + 2
    run_study(num_trials=2, num_seeds=3)
    assert len(read_fits()) == 2 + 3
    result = run_study(models=[InvertedPopularity], num_seeds=3)
    assert len(read_fits()) == 2 + 3
    assert set(result.results.model) == {"LoggedModel", "InvertedPopularity", "popularity"}

    earlier_point = read_state().selected_point
    run_study(num_trials=16, num_seeds=3)
    state = read_state()
    assert state.selected_point != earlier_point
    assert len(read_fits()) == 16 + 3 + 3
    assert {run.summary["hyperparameters"]["weight"] for run in state.runs} == {
        state.selected_point["weight"]
    }


def test_a_smaller_budget_reports_that_budget_without_a_fit():
    expected = run_study(num_trials=2, num_seeds=1).results[COMPARED_COLUMNS]
    run_study(num_trials=8, num_seeds=2)
    fit_count = len(read_fits())
    result = run_study(num_trials=2, num_seeds=1)
    pd.testing.assert_frame_equal(result.results[COMPARED_COLUMNS], expected)
    assert len(read_fits()) == fit_count


def test_another_cutoff_repeats_the_final_runs_only():
    run_study()
    result = run_study(top_k=[5])
    assert len(read_fits()) == 3 + 2 + 2
    assert result.results[["recall@5", "recall@10"]].notna().all(axis=None)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"protocol": "new-users"}, "protocol was transductive and is now new-users"),
        ({"preset": "paper"}, "preset was default and is now paper"),
        ({"dataset": "demo"}, "the dataset was shop and is now demo"),
        ({"hyperparameters": {"max_epochs": 3}}, "max_epochs was 500 and is now 3"),
        (
            {"models": [{"model": LOGGED_MODEL, "search_space": {"weight": [5.0]}}]},
            r"search_space weight was .*10\.0.* and is now .*5\.0",
        ),
    ],
)
def test_another_study_is_refused_and_changes_nothing(keywords, message):
    run_study()
    journal = Path("output/study.jsonl").read_bytes()
    with pytest.raises(InputError, match=message):
        run_study(**keywords)
    assert Path("output/study.jsonl").read_bytes() == journal


def test_a_file_that_no_study_wrote_is_not_overwritten():
    Path("results.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        run_study(output_directory=".")
    assert Path("results.csv").read_text() == "mine"


def test_changed_data_is_refused():
    run_study()
    write_dataset(Path("shop"), seed=1)
    with pytest.raises(InputError, match=r"dataset shop: dataset_hash was \w+ and is now \w+"):
        run_study()


def test_edited_source_needs_a_rerun_which_resumes_and_spares_other_models(monkeypatch):
    shutil.copy(MODELS_FILE, "mine.py")
    models = ["mine.py:LoggedModel", {"model": LOGGED_MODEL, "label": "other"}]
    run_study(models=models)
    Path("mine.py").write_text(MODELS_FILE.read_text().replace("self.weight *", "-self.weight *"))
    with pytest.raises(InputError, match=r"source was edited.*--rerun LoggedModel"):
        run_study(models=models)
    Path("fits.jsonl").unlink()

    def interrupt_run(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fits, "run_final_fit", interrupt_run)
        run_study(models=models, rerun="mine.py:LoggedModel")
    scores = run_study(models=models, rerun="LoggedModel").summary.set_index("model")["recall@10"]
    assert len(read_fits()) == 3 + 2
    assert scores["LoggedModel"] < scores["other"]
    run_study(models=models, rerun="LoggedModel")
    assert len(read_fits()) == 2 * (3 + 2)


def test_a_second_study_in_the_default_directory_gets_a_subdirectory():
    first = run_study(output_directory=None)
    results = Path("benchmark-output/results.csv").read_text()
    second = run_study(output_directory=None, protocol="new-users")
    assert first.output_directory == second.output_directory.parent == Path("benchmark-output")
    assert Path("benchmark-output/results.csv").read_text() == results
    repeated = run_study(output_directory=None, protocol="new-users")
    assert repeated.output_directory == second.output_directory
    assert len(read_fits()) == 2 * (3 + 2)
