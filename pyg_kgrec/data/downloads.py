"""Download the named datasets from pinned commits, and verify and cache their files."""

import csv
import hashlib
import os
import sys
from functools import cache, partial
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from pyg_kgrec.errors import InputError

CACHE_VARIABLE = "PYG_KGREC_CACHE_DIRECTORY"
MIRROR_VARIABLE = "PYG_KGREC_DOWNLOAD_URL"
_DEFAULT_URL = "https://raw.githubusercontent.com"
_TIMEOUT_SECONDS = 30

_MOVIELENS_TERMS = (
    "MovieLens (Harper and Konstan, GroupLens): research use only; no redistribution or "
    "commercial use without permission."
)
_KGIN_TERMS = "Split and KG by Wang et al. (KGAT, KGIN): research use only; no redistribution."
_TERMS = {
    "amazon-book": "Amazon reviews (He and McAuley) with KB4Rec (Zhao et al.), split by Li et al. "
    "(LightKG): research use only; no redistribution.",
    "book-crossing": "Book-Crossing (Ziegler et al.), KG by Wang et al., split by Li et al. "
    "(LightKG): research use only.",
    "lastfm": "HetRec 2011 Last.fm (Cantador, Brusilovsky and Kuflik), KG by Wang et al., split "
    "by Li et al. (LightKG): non-commercial research use only.",
    "ml-100k": f"{_MOVIELENS_TERMS} KG by Zhao et al. (KB4Rec, RecBole).",
    "ml-1m": f"{_MOVIELENS_TERMS} KG by Zhao et al. (KB4Rec), split by Li et al. (LightKG).",
    "kgin-alibaba-fashion": f"Alibaba-iFashion (Chen et al.). {_KGIN_TERMS}",
    "kgin-amazon-book": f"Amazon reviews (He and McAuley). {_KGIN_TERMS}",
    "kgin-last-fm": f"Last.fm listening histories. {_KGIN_TERMS}",
}


class RemoteFile(NamedTuple):
    repository: str
    commit: str
    path: str
    git_blob_sha1: str


@cache
def get_named_datasets() -> dict[str, list[RemoteFile]]:
    """Return the files of each dataset that can be downloaded."""
    datasets: dict[str, list[RemoteFile]] = {}
    lines = files("pyg_kgrec.data").joinpath("downloads.tsv").read_text("utf-8").splitlines()
    for name, *fields in csv.reader(lines[1:], delimiter="\t"):
        datasets.setdefault(name, []).append(RemoteFile(*fields))
    return datasets


def compute_git_blob_sha1(path: Path) -> str:
    """Return the id that git gives the content of `path`."""
    header = b"blob %d\0" % path.stat().st_size
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def fetch_dataset(name: str) -> Path:
    """Return the cache directory of a named dataset, after downloading what it lacks."""
    import pooch

    directory = Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("pyg_kgrec")).expanduser()
    directory /= name
    base_url = (os.environ.get(MIRROR_VARIABLE) or _DEFAULT_URL).rstrip("/")
    pending = {}
    for remote in get_named_datasets()[name]:
        path = directory / PurePosixPath(remote.path).name
        if not path.is_file() or compute_git_blob_sha1(path) != remote.git_blob_sha1:
            url = f"{base_url}/{remote.repository}/{remote.commit}/{remote.path}"
            pending[url] = (path, remote.git_blob_sha1)
    if pending:
        print(f"Downloading {name} to {directory}.\nTerms: {_TERMS[name]}", file=sys.stderr)

    logger = pooch.get_logger()
    was_disabled, logger.disabled = logger.disabled, True
    try:
        for url, (path, expected_sha1) in list(pending.items()):
            path.unlink(missing_ok=True)
            downloader = partial(_download_verified_file, expected_sha1)
            pooch.retrieve(url, None, fname=path.name, path=directory, downloader=downloader)
            del pending[url]
    except (OSError, ValueError) as error:
        urls = "".join(f"\n  {url}" for url in pending)
        raise InputError(
            f"Cannot download {name} ({type(error).__name__}: {error}). To work offline, put "
            f"these files in {directory}:{urls}"
        ) from error
    finally:
        logger.disabled = was_disabled
    return directory


def _download_verified_file(expected_sha1: str, url: str, output_file: str, fetcher: Any) -> None:
    """Download to pooch's temporary file, which pooch deletes if this function raises."""
    import pooch

    download_file = pooch.HTTPDownloader(
        progressbar=sys.stderr.isatty(), chunk_size=2**16, timeout=_TIMEOUT_SECONDS
    )
    download_file(url, output_file, fetcher)
    # pooch's own check has no algorithm for git's blob ids.
    if (sha1 := compute_git_blob_sha1(Path(output_file))) != expected_sha1:
        raise ValueError(f"checksum mismatch: expected {expected_sha1}, received {sha1}")
