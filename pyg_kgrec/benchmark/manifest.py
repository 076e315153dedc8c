"""The rules by which a request extends a stored study, or is refused."""

import copy
import shlex
import uuid
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from pyg_kgrec.benchmark.records import Manifest
from pyg_kgrec.benchmark.settings import BASELINE_MODEL, find_label
from pyg_kgrec.errors import InputError


def _iterate_differences(stored: Any, requested: Any, path: str = "") -> Iterator[str]:
    if isinstance(stored, Mapping) and isinstance(requested, Mapping):
        for key in {**stored, **requested}:
            before, after = stored.get(key, "absent"), requested.get(key, "absent")
            yield from _iterate_differences(before, after, f"{path} {key}".strip())
    elif stored != requested:
        width = 12 if path.endswith("_hash") else 200
        yield f"{path} was {stored!s:.{width}} and is now {requested!s:.{width}}"


def find_study_conflicts(stored: Manifest, request: Manifest) -> list[str]:
    """Return the differences that make `request` another study, whatever its models."""
    conflicts = list(_iterate_differences(stored["identity"], request["identity"]))
    shared_names = [name for name in request["datasets"] if name in stored["datasets"]]
    if not shared_names:
        stored_names, names = (", ".join(manifest["datasets"]) for manifest in (stored, request))
        conflicts.append(
            f"the dataset was {stored_names} and is now {names} (list both to add a dataset)"
        )
    for name in shared_names:
        before, after = (manifest["datasets"][name]["identity"] for manifest in (stored, request))
        if before["dataset_hash"] != after["dataset_hash"]:
            conflicts += _iterate_differences(before, after, f"dataset {name}:")
    return conflicts


def _find_model_conflicts(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> list[str]:
    conflicts = list(_iterate_differences(stored["identity"], requested["identity"]))
    for name, values in requested["hyperparameters"].items():
        stored_values = stored["hyperparameters"].get(name, values)
        conflicts += _iterate_differences(stored_values, values, "hyperparameter")
    return [
        conflict.replace("source_hash", "its source was edited: the hash")
        for conflict in dict.fromkeys(conflicts)
    ]


def merge_request(
    stored: Manifest | None, request: Manifest, rerun: Collection[str], fitted: Collection[str]
) -> Manifest:
    """Return the manifest that covers both. A requested cell takes the requested budget.

    A model may differ from the stored one if its label is in `rerun`, or is not in `fitted`, the
    labels that have a stored fit.
    """
    if stored is None:
        manifest = copy.deepcopy(request) | {"study_id": uuid.uuid4().hex}
    elif conflicts := find_study_conflicts(stored, request):
        raise InputError(
            f"The stored study differs from this one: {'; '.join(conflicts)}. Use another "
            "--output-directory, and with --storage-url another --study-name."
        )
    else:
        manifest = copy.deepcopy(stored)
        for label, entry in request["models"].items():
            _merge_model(manifest, label, entry, label in rerun, label in fitted)
        manifest["datasets"] |= request["datasets"]
        manifest["top_k"] = sorted({*stored["top_k"], *request["top_k"]})
        for name in ("description", "diagnostics", "reference_model"):
            manifest[name] = request[name] or stored[name]
        cells = {
            (cell["dataset"], cell["model"], cell["train_ratio"]): cell
            | {"revision": manifest["models"][cell["model"]]["revision"]}
            for cell in (*manifest["cells"], *request["cells"])
        }
        manifest["cells"] = list(cells.values())
    reference_model = manifest["reference_model"] or BASELINE_MODEL
    manifest["reference_model"] = find_label("reference model", reference_model, manifest["models"])
    return manifest


def _merge_model(
    manifest: Manifest, label: str, entry: dict[str, Any], is_rerun: bool, has_fits: bool
) -> None:
    stored = manifest["models"].get(label, entry)
    conflicts = _find_model_conflicts(stored, entry)
    if conflicts and has_fits and not is_rerun:
        raise InputError(
            f"Model {label} differs from the stored study: {'; '.join(conflicts)}. Pass --rerun "
            f"{shlex.quote(label)} to replace its results, or use another --output-directory."
        )
    # An interrupted rerun resumes under the same command.
    if conflicts or (is_rerun and not stored["is_rerunning"]):
        manifest["models"][label] = entry | {"revision": stored["revision"] + 1}
        manifest["models"][label]["is_rerunning"] = is_rerun
        manifest["cells"] = [cell for cell in manifest["cells"] if cell["model"] != label]
    else:
        manifest["models"][label] = entry | {
            "revision": stored["revision"],
            "is_rerunning": stored["is_rerunning"],
            "hyperparameters": stored["hyperparameters"] | entry["hyperparameters"],
        }
