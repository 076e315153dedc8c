import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

from pyg_kgrec import run_benchmark
from pyg_kgrec.benchmark.store import StudyLocation

REPOSITORY = Path(__file__).resolve().parents[2]
MODELS_FILE = Path(__file__).with_name("models.py")
LOGGED_MODEL = f"{MODELS_FILE}:LoggedModel"


def write_dataset(directory, seed=0, relation="genre"):
    """Write 60 users who each take 8 items of one of 3 genres, with skewed popularity."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(2, 22)
    rows = [
        (f"u{user}", f"i{3 * rank + user % 3}")
        for user in range(60)
        for rank in rng.choice(20, 8, replace=False, p=weights / weights.sum())
    ]
    directory.mkdir(exist_ok=True)
    interactions = pd.DataFrame(rows, columns=["user_id", "item_id"])
    interactions.to_csv(directory / "interactions.csv", index=False)
    triples = [(item, relation, f"g{int(item[1:]) % 3}") for item in interactions.item_id.unique()]
    frame = pd.DataFrame(triples, columns=["head", "relation", "tail"])
    frame.to_csv(directory / "triples.csv", index=False)
    return directory


def run_study(dataset="shop", models=(LOGGED_MODEL,), **keywords):
    defaults = {"num_trials": 3, "num_seeds": 2, "output_directory": "output", "device": "cpu"}
    return run_benchmark(dataset, models, show_progress=False, **defaults | keywords)


def read_fits():
    """Return (class name, weight, noise, process id, thread count) of each started fit."""
    path = Path(os.environ["FIT_LOG"])
    lines = path.read_text().splitlines() if path.exists() else []
    return [tuple(json.loads(line)) for line in lines]


def read_state(model="LoggedModel", directory="output"):
    with StudyLocation(Path(directory)).open_stores() as (store, _):
        states = store.read_states(store.read_manifest())
    return next(state for state in states if state.cell.model == model)


def start_blocked_command(blocked_fit, *options):
    """Start the command in a new process, and return it once it blocks inside of that fit."""
    blocked_file = Path("blocked")
    environment = os.environ | {
        "BLOCKED_FIT": str(blocked_fit),
        "BLOCKED_FILE": str(blocked_file),
        "PYTHONPATH": str(REPOSITORY),
    }
    command = [sys.executable, "-m", "pyg_kgrec", "benchmark", "shop", "--models", LOGGED_MODEL]
    process = subprocess.Popen(
        [*command, "--device", "cpu", *options], env=environment, stderr=subprocess.PIPE, text=True
    )
    deadline = time.monotonic() + 120
    while not blocked_file.exists():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise AssertionError(f"fit {blocked_fit} did not start: {process.communicate()[1]}")
        time.sleep(0.02)
    return process
