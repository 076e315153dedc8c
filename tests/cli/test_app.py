import json
import subprocess
import sys

SCRIPT = """
import json, sys
from pyg_kgrec.cli import main
results = []
for arguments in json.loads(sys.argv[1]):
    try:
        main(arguments.split())
    except SystemExit as error:
        results.append([error.code, sorted({"torch", "pandas", "numpy"} & sys.modules.keys())])
print(json.dumps(results))
"""
EXPECTED_STATUSES = {
    "--help": 0,
    "describe --help": 0,
    "train --help": 0,
    "recommend --help": 0,
    "benchmark --help": 0,
    "fit": 2,
    "train": 2,
    "train demo --model lightgk": 2,
    "train demo --model missing.py:Model": 2,
    "train demo --train-ratio 0.9": 2,
    "train demo --train-ratio nan": 2,
    "train demo --protocol new": 2,
    "train demo --preset papr": 2,
    "train demo --top-k 0": 2,
    "train demo --seed -1": 2,
    "train demo --hyperparameter num_layers": 2,
    "train demo --protocol new-users --shares 0.5": 2,
    "recommend missing": 2,
    "recommend missing --all-users": 2,
    "recommend missing --all-users --user-id 1": 2,
}


def test_help_and_usage_errors_import_no_numerical_library():
    command = [sys.executable, "-c", SCRIPT, json.dumps(list(EXPECTED_STATUSES))]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    results = dict(zip(EXPECTED_STATUSES, json.loads(process.stdout.splitlines()[-1]), strict=True))
    assert results == {arguments: [status, []] for arguments, status in EXPECTED_STATUSES.items()}
    assert "Traceback" not in process.stderr


def test_the_module_is_the_same_program():
    command = [sys.executable, "-m", "pyg_kgrec", "train", "demo", "--model", "lightgk"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (process.returncode, process.stdout) == (2, "")
    (message,) = process.stderr.splitlines()
    assert message.startswith("Error: Unknown model 'lightgk'. Did you mean 'lightkg'?")
