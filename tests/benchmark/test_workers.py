import os
import socket
import traceback
import uuid
from multiprocessing import active_children
from pathlib import Path

import pandas as pd
import pytest
import torch

from pyg_kgrec.benchmark import build_report, fits, pool
from pyg_kgrec.errors import InputError, WorkerError
from tests.benchmark.helper import (
    MODELS_FILE,
    read_fits,
    read_state,
    run_study,
    start_blocked_command,
)
from tests.benchmark.models import LoggedModel

pytestmark = pytest.mark.usefixtures("without_plots")


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(pool, "count_usable_cores", lambda: 2)


@pytest.fixture
def postgres_url():
    if "PYG_KGREC_TEST_POSTGRES_URL" not in os.environ:
        pytest.skip("PYG_KGREC_TEST_POSTGRES_URL is not set; .ci/start-postgres prints one")
    return os.environ["PYG_KGREC_TEST_POSTGRES_URL"]


def test_two_workers_share_one_search_without_a_repeated_fit(two_cores):
    result = run_study(models=f"{MODELS_FILE}:RendezvousModel", num_trials=16, num_workers=2)
    started_fits = read_fits()
    assert len(started_fits) == 16 + 2 and len({fit[1:3] for fit in started_fits}) == 16
    assert len({fit[3] for fit in started_fits}) == 2
    assert {fit[4] for fit in started_fits} == {1}
    assert list(result.results.num_trials) == [16, 16, 0, 0]
    assert active_children() == []


def test_a_bug_in_a_child_worker_stops_the_run(two_cores):
    source = MODELS_FILE.read_text().replace(
        "        time.sleep(0.05)", f"        assert os.getpid() == {os.getpid()}, 'child bug'"
    )
    Path("mine.py").write_text(source.replace("break", "time.sleep(0.1); break"))
    with pytest.raises(WorkerError, match="AssertionError: child bug"):
        run_study(models="mine.py:RendezvousModel", num_trials=16, num_seeds=50, num_workers=2)


def test_a_local_class_is_refused_with_several_workers(two_cores):
    class LocalModel(LoggedModel):
        pass

    with pytest.raises(InputError, match="must be importable"):
        run_study(models=LocalModel, num_workers=2)


def test_workers_divide_the_cores_and_the_gpus(monkeypatch):
    monkeypatch.setattr(pool, "count_usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    resources = pool.assign_resources(3, "cuda")
    assert [device.index for device in resources.devices] == [0, 1, 0]
    assert resources.num_threads == 2
    assert [device.index for device in pool.assign_resources(2, "cuda:1").devices] == [1, 1]
    with pytest.warns(match="reduced from 20 to 8"):
        assert len(pool.assign_resources(20, "cpu").devices) == 8


def test_postgres_workers_share_a_study_and_take_over_from_a_killed_one(postgres_url, monkeypatch):
    study_name = uuid.uuid4().hex
    process = start_blocked_command(
        3,
        *("--num-trials", "8", "--num-seeds", "2", "--output-directory", "first"),
        *("--storage-url", postgres_url, "--study-name", study_name),
    )
    run_trial, indices = fits.run_trial, []

    def kill_in_last_unclaimed_trial(model, split, index, *arguments):
        indices.append(index)
        if index == 7:
            process.kill()
        return run_trial(model, split, index, *arguments)

    monkeypatch.setattr(fits, "run_trial", kill_in_last_unclaimed_trial)
    try:
        result = run_study(num_trials=8, storage_url=postgres_url, study_name=study_name)
    finally:
        process.kill()
    assert indices == [3, 4, 5, 6, 7, 2]
    assert len({str(trial.point) for trial in read_state().trials}) == 8
    assert len(read_fits()) == 8 + 2 + 1

    arguments = {"num_trials": 8, "output_directory": "first", "study_name": study_name}
    resumed = run_study(storage_url=postgres_url, **arguments)
    assert len(read_fits()) == 8 + 2 + 1
    pd.testing.assert_frame_equal(resumed.results, result.results)
    pd.testing.assert_frame_equal(build_report("first").results, result.results)
    password = postgres_url.partition("@")[0].rpartition(":")[2]
    assert password not in process.communicate()[1]
    for path in Path().rglob("*.*"):
        assert path.is_dir() or password.encode() not in path.read_bytes()
    with pytest.raises(InputError, match="Pass --storage-url"):
        run_study(**arguments)
    with pytest.raises(InputError, match="not the one under this --storage-url"):
        run_study(storage_url=postgres_url, study_name=uuid.uuid4().hex)


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://user:{secret}@127.0.0.1:{port}/db",
        "postgresql://user@127.0.0.1:{port}/db?password={secret}",
        "postgresql://user:a@{secret}@127.0.0.1:{port}/db",
        "postgresql://user:{secret}",
        "postgres:/user:{secret}@127.0.0.1:{port}",
    ],
)
def test_a_connection_error_never_shows_the_password(template):
    pytest.importorskip("psycopg")
    secret = uuid.uuid4().hex
    # A bound socket that does not listen refuses every connection.
    with socket.socket() as closed_socket, pytest.raises(InputError) as raised:
        closed_socket.bind(("127.0.0.1", 0))
        run_study(storage_url=template.format(secret=secret, port=closed_socket.getsockname()[1]))
    assert secret not in "".join(traceback.format_exception(raised.value))
