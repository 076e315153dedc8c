import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from pyg_kgrec.data import downloads, load_dataset
from pyg_kgrec.errors import InputError
from tests.data.helper import get_pairs, write_files

CONTENT = b"user_id:token\titem_id:token\nu\ta\n"
# From `git hash-object`.
CONTENT_SHA1 = "7d306447b79daadb771dfedaeb36208e0bb80651"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve the only file of a stand-in for `lastfm` on a loopback port."""
    state = SimpleNamespace(content=CONTENT, status=200, paths=[], cache=tmp_path / "lastfm")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.paths.append(self.path)
            self.send_response(state.status)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(state.content)

        def log_message(self, *arguments):
            pass

    remote = downloads.RemoteFile("owner/repository", "commit", "data/a.inter", CONTENT_SHA1)
    monkeypatch.setattr(downloads, "get_named_datasets", lambda: {"lastfm": [remote]})
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        monkeypatch.setenv(downloads.MIRROR_VARIABLE, f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv(downloads.CACHE_VARIABLE, str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield state
        http_server.shutdown()


def test_download_is_cached_and_shows_terms(server, capsys):
    for _ in range(2):
        data = load_dataset("lastfm")
        assert (data.dataset_name, get_pairs(data)) == ("lastfm", {("u", "a")})
    assert server.paths == ["/owner/repository/commit/data/a.inter"]
    output = capsys.readouterr()
    assert output.out == "" and output.err.count("Terms: HetRec") == 1


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (CONTENT.upper(), 200, "checksum mismatch"),
        (CONTENT[:9], 200, "IncompleteRead"),
        (CONTENT, 404, "404"),
    ],
)
def test_broken_download_leaves_no_file(server, content, status, cause):
    server.content, server.status = content, status
    with pytest.raises(InputError, match=cause) as error:
        load_dataset("lastfm")
    assert f"put these files in {server.cache}" in str(error.value)
    assert list(server.cache.iterdir()) == []


@pytest.mark.parametrize(("content", "request_count"), [(CONTENT, 0), (CONTENT[:9], 1)])
def test_cached_file_is_verified(server, content, request_count):
    write_files(server.cache, {"a.inter": content})
    assert get_pairs(load_dataset("lastfm")) == {("u", "a")}
    assert len(server.paths) == request_count


def test_local_dataset_takes_precedence_over_a_name(server, tmp_path, monkeypatch):
    write_files(tmp_path / "work" / "lastfm", {"interactions.csv": "user_id,item_id\nv,b\n"})
    monkeypatch.chdir(tmp_path / "work")
    assert get_pairs(load_dataset("lastfm")) == {("v", "b")}


def test_every_dataset_has_terms():
    assert downloads.get_named_datasets().keys() == downloads._TERMS.keys()


@pytest.mark.parametrize("name", ["lastfm", "book-crossing", "ml-100k"])
def test_pinned_hashes_match_the_real_files(shared_data_directory, name):
    for remote in downloads.get_named_datasets()[name]:
        path = shared_data_directory / name / remote.path.rpartition("/")[2]
        assert downloads.compute_git_blob_sha1(path) == remote.git_blob_sha1
