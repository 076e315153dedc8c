"""The model file: one versioned safetensors file, without pickle. See docs/recommending.md."""

import json
import os
import stat
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pyg_kgrec import __version__
from pyg_kgrec.data.flatten import FlatGraph, GraphSizes
from pyg_kgrec.data.schema import NODE_TYPES
from pyg_kgrec.errors import InputError
from pyg_kgrec.files import write_atomically
from pyg_kgrec.nn.collaborative import CollaborativeGraph
from pyg_kgrec.recommender.recommender import Recommender
from pyg_kgrec.recommender.vocabulary import Vocabulary
from pyg_kgrec.registry import BUILT_IN_MODELS, ModelClass, get_model_name, resolve_model_class
from pyg_kgrec.training.devices import resolve_device
from pyg_kgrec.training.trainer import create_model

FORMAT_NAME = "pyg_kgrec"
FORMAT_VERSION = 1


def save_recommender(recommender: Recommender, path: str | os.PathLike[str]) -> None:
    """Write `recommender` atomically: a failed write leaves an existing file intact."""
    if not isinstance(recommender, Recommender):
        raise InputError(f"recommender must be a Recommender, got {type(recommender).__name__}.")
    path = check_output_file(path)
    model, flat = recommender.model, recommender.graph.flat
    try:
        manifest = json.dumps(
            {
                "model": get_model_name(type(model)),
                "is_built_in": type(model).__module__.startswith("pyg_kgrec."),
                "hyperparameters": model.hyperparameters,
                "sizes": asdict(flat.sizes),
                "relation_names": flat.relation_names,
                "result": recommender.result,
            }
        )
    except TypeError as error:
        raise InputError(f"Hyperparameters must be JSON values to be saved: {error}.") from error

    # Everything whose size follows the data is a tensor, because the header is limited to 100 MB.
    tensors = {
        "manifest": _copy_bytes(manifest.encode()),
        "graph/interactions": flat.interactions.int(),
        "graph/triples": flat.triples.int(),
        "graph/training_item_mask": flat.training_item_mask,
        **{f"features/{node_type}": x for node_type, x in flat.features.items()},
        **{f"state/{name}": tensor for name, tensor in model.state_dict().items()},
    }
    if recommender.seen_interactions.size(1) > flat.sizes.num_interactions:
        tensors["seen_interactions"] = recommender.seen_interactions.int()
    for node_type, vocabulary in recommender.vocabularies.items():
        tensors |= _encode_strings(f"ids/{node_type}", vocabulary.ids)
        tensors |= _encode_strings(f"labels/{node_type}", vocabulary.labels)
        tensors |= _encode_strings(f"texts/{node_type}", flat.texts.get(node_type))
    tensors = _separate_storages(tensors)
    metadata = {
        "format": FORMAT_NAME,
        "version": str(FORMAT_VERSION),
        "release": __version__,
        "crc32": compute_checksum(tensors),
    }
    try:
        with write_atomically(path) as temporary_path:
            # safetensors creates its file with mode 600, which a serving account cannot read.
            temporary_path.touch()
            mode = (path if path.exists() else temporary_path).stat().st_mode
            save_file(tensors, temporary_path, metadata)
            temporary_path.chmod(stat.S_IMODE(mode))
    except (OSError, SafetensorError) as error:
        raise OSError(f"Cannot write {path}: {error}. An existing file is intact.") from error


def check_output_file(path: str | os.PathLike[str]) -> Path:
    """Return the file that `path` resolves to, or raise `InputError` if it cannot be written."""
    resolved = Path(path).expanduser().resolve()
    try:
        if resolved.exists() and not resolved.is_file():
            raise InputError(f"The output file {path} is a directory or a special file.")
        if resolved.exists() and not os.access(resolved, os.W_OK):
            raise InputError(f"The output file {path} is read-only.")
        tempfile.NamedTemporaryFile(dir=resolved.parent, prefix=f".{resolved.name}.tmp.").close()
    except OSError as error:
        raise InputError(f"The output file {path} is not writable: {error.strerror}.") from error
    return resolved


def load_recommender(
    path: str | os.PathLike[str],
    model_class: str | ModelClass | None = None,
    *,
    device: torch.device | str | None = None,
) -> Recommender:
    """Read a model file. It runs no code from the file.

    Args:
        path: A file from `save_recommender` or `pyg-kgrec train --output-file`.
        model_class: The class of a model that is not built in, or `my_model.py:MyModel`.
        device: `None` selects a GPU if there is one, whichever device wrote the file.
    """
    device = resolve_device(device)
    tensors = _read_tensors(Path(path).expanduser())
    manifest = json.loads(tensors["manifest"].numpy().tobytes())
    model_class = _resolve_saved_class(path, manifest, model_class)
    vocabularies, flat = _decode_graph(tensors, manifest)
    graph = CollaborativeGraph(flat.to(device))
    with torch.random.fork_rng([]):
        hyperparameters = model_class.complete_hyperparameters(manifest["hyperparameters"])
        model = create_model(model_class, graph, hyperparameters)
        try:
            model.restore_state(_select_group(tensors, "state/"))
        except RuntimeError as error:
            raise InputError(f"{path} does not match {model_class.__name__}: {error}") from error
    seen = tensors.get("seen_interactions", graph.interactions).long()
    return Recommender(model.to(device), graph, vocabularies, seen, manifest["result"])


def _read_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist, or is not a regular file.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            if metadata.get("format") != FORMAT_NAME or not version.isdecimal():
                raise InputError(f"{path} is a safetensors file, but not a pyg_kgrec model file.")
            if int(version) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {version}, and pyg_kgrec {__version__} reads "
                    f"versions up to {FORMAT_VERSION}. Upgrade pyg_kgrec."
                )
            # Copies, since the memory map would change if the file were overwritten in place.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a model file: {error}.") from error
    except OSError as error:
        raise InputError(f"The model file {path} is not readable: {error}.") from error
    if compute_checksum(tensors) != metadata.get("crc32"):
        raise InputError(f"The model file {path} is damaged: its checksum does not match.")
    return tensors


def compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of the names and bytes of contiguous CPU tensors, in order of name."""
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensors[name].numel():
            checksum = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _resolve_saved_class(
    path: object, manifest: Mapping[str, Any], model_class: str | ModelClass | None
) -> ModelClass:
    name = manifest["model"]
    if model_class is None:
        # `resolve_model_class` imports source files, so it gets no other name from a model file.
        if manifest["is_built_in"] and name in BUILT_IN_MODELS:
            return resolve_model_class(name)
        raise InputError(
            f"{path} holds a {name} model, which is not built in. Pass its class as model_class "
            f"(--model my_model.py:{name})."
        )
    model_class = resolve_model_class(model_class)
    if get_model_name(model_class) != name:
        raise InputError(f"{path} holds a {name} model, not {get_model_name(model_class)}.")
    return model_class


def _decode_graph(
    tensors: Mapping[str, Tensor], manifest: Mapping[str, Any]
) -> tuple[dict[str, Vocabulary], FlatGraph]:
    vocabularies, texts = {}, {}
    for node_type in NODE_TYPES:
        has_labels = f"labels/{node_type}/offsets" in tensors
        vocabularies[node_type] = Vocabulary(
            node_type,
            _decode_strings(tensors, f"ids/{node_type}"),
            _decode_strings(tensors, f"labels/{node_type}") if has_labels else None,
        )
        if f"texts/{node_type}/offsets" in tensors:
            strings = _decode_strings(tensors, f"texts/{node_type}")
            texts[node_type] = strings.to_numpy(zero_copy_only=False)
    return vocabularies, FlatGraph(
        sizes=GraphSizes(**manifest["sizes"]),
        interactions=tensors["graph/interactions"].long(),
        triples=tensors["graph/triples"].long(),
        relation_names=tuple(manifest["relation_names"]),
        training_item_mask=tensors["graph/training_item_mask"],
        features=_select_group(tensors, "features/"),
        texts=texts,
    )


def _select_group(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def _separate_storages(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous CPU tensors that share no storage, as safetensors requires."""
    separated, addresses = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in addresses or storage.nbytes() != tensor.nbytes
        addresses.add(storage.data_ptr())
        separated[name] = tensor.clone() if is_shared else tensor
    return separated


def _copy_bytes(buffer: Any) -> Tensor:
    return torch.from_numpy(np.frombuffer(buffer, np.uint8).copy())


def _encode_strings(name: str, strings: pa.Array | np.ndarray | None) -> dict[str, Tensor]:
    """Encode strings as Arrow does: concatenated UTF-8, and n + 1 int64 offsets."""
    if strings is None:
        return {}
    _, offsets, content = pa.array(strings, pa.large_string()).buffers()
    return {
        f"{name}/offsets": _copy_bytes(offsets).view(torch.int64)[: len(strings) + 1],
        f"{name}/utf8": _copy_bytes(content),
    }


def _decode_strings(tensors: Mapping[str, Tensor], name: str) -> pa.Array:
    offsets, content = tensors[f"{name}/offsets"].numpy(), tensors[f"{name}/utf8"].numpy()
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    strings = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
    strings.validate(full=True)
    return strings
