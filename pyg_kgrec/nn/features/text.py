"""Sentence-BERT features, cached on disk."""

import hashlib
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import pooch
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pyg_kgrec.data.downloads import CACHE_VARIABLE
from pyg_kgrec.errors import DataWarning, InputError
from pyg_kgrec.files import write_atomically

DEFAULT_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CACHE_VERSION = 1
# Four characters before the mark keep initials and titles, as in "Mr. J. Smith", together.
SENTENCE_BOUNDARY = re.compile(r"(?<=[\w)]{4}[.!?])\s+|\s*\n\s*")


def encode_texts(
    texts: Sequence[str], model_name: str = DEFAULT_TEXT_MODEL, device: torch.device | str = "cpu"
) -> Tensor:
    """Return the mean sentence vector of each text on the CPU, and 0 for a blank text.

    A cached result needs neither the model nor sentence-transformers.

    Args:
        texts: At least one must not be blank.
        model_name: A sentence-transformers model name or directory.
        device: Where the model runs.
    """
    if not model_name.strip():
        raise InputError(f"text_model must be a model name or a directory, got {model_name!r}.")
    path = _get_cache_path(texts, model_name)
    try:
        return load_file(path)["vectors"]
    except (OSError, SafetensorError):
        vectors = _compute_vectors(texts, model_name, device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            save_file({"vectors": vectors}, temporary_path)
    except (OSError, SafetensorError) as error:
        message = f"Cannot cache the text features in {path.parent}: {error}. Set {CACHE_VARIABLE}."
        warnings.warn(message, DataWarning, stacklevel=2)
    return vectors


def _get_cache_path(texts: Sequence[str], model_name: str) -> Path:
    """The key covers the texts, the model's name and, for a directory, the state of its files."""
    paths = sorted(path for path in Path(model_name).rglob("*") if path.is_file())
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = json.dumps([CACHE_VERSION, model_name, files, list(texts)])
    directory = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("pyg_kgrec")).expanduser()
    return directory / "text-features" / f"{hashlib.sha256(key.encode()).hexdigest()}.safetensors"


def _compute_vectors(texts: Sequence[str], model_name: str, device: torch.device | str) -> Tensor:
    try:
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(
            "use_text needs sentence-transformers: install the extra with "
            "`pip install 'pyg_kgrec[text]'`, or set use_text=false."
        ) from error

    sentence_indices: dict[str, int] = {}
    entries = [
        (row, sentence_indices.setdefault(sentence, len(sentence_indices)))
        for row, text in enumerate(texts)
        for sentence in SENTENCE_BOUNDARY.split(text.strip())
        if sentence
    ]
    # Constructing a model can draw from the global generator, which a cache hit would not.
    with torch.random.fork_rng([]):
        try:
            model = SentenceTransformer(model_name, device=str(device))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load text_model {model_name!r}: {error}") from error
        vectors = model.encode(
            list(sentence_indices), convert_to_tensor=True, show_progress_bar=sys.stderr.isatty()
        )
    rows, columns = torch.tensor(entries).t()
    total = torch.zeros(len(texts), vectors.size(1))
    total.index_add_(0, rows, vectors.cpu().float()[columns])
    return total / torch.bincount(rows, minlength=len(texts)).clamp(min=1).unsqueeze(1)
