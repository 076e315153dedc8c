"""Two real processes on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from pyg_kgrec.cli import main

ARGUMENTS = [
    "train",
    "demo",
    "--model",
    "lightkg",
    "--device",
    "cpu",
    "--json",
    "--max-epochs",
    "30",
]
ARGUMENTS += [
    "--hyperparameter",
    "early_stopping_epochs=30",
    "--hyperparameter",
    "embedding_dim=16",
]
TIMEOUT_SECONDS = 240


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def start_worker(rank, port, arguments):
    environment = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return subprocess.Popen(
        [sys.executable, "-m", "pyg_kgrec", *arguments],
        env=os.environ | {key: str(value) for key, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_job_reports_a_dead_worker_and_resumes_to_the_result_of_one_process(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    arguments = [*ARGUMENTS, "--checkpoint-directory", str(tmp_path)]
    port = find_free_port()
    writer, other = (start_worker(rank, port, arguments) for rank in range(2))
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (
            not any(tmp_path.glob("*.pt")) and writer.poll() is None and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        other.kill()
        output, error_output = writer.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        for worker in (writer, other):
            worker.kill()
            worker.communicate()
    assert (writer.returncode, output) == (1, "")
    assert "lost the connection to another worker" in error_output
    assert "Traceback" not in error_output

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    output = subprocess.check_output(
        [*torchrun, "-m", "pyg_kgrec", *arguments], timeout=TIMEOUT_SECONDS
    )
    with pytest.raises(SystemExit, match="0"):
        main(ARGUMENTS)
    resumed, expected = json.loads(output), json.loads(capsys.readouterr().out)
    assert resumed["num_epochs"] == 30
    assert resumed["best_epoch"] == expected["best_epoch"]
    assert resumed["test"] == pytest.approx(expected["test"], abs=0.01)
