import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from helpers import COMMON, refused, train
from pretrained import tiny
from steadytrain.data.download import download


@pytest.fixture
def serve(monkeypatch, tmp_path):
    monkeypatch.setenv("STEADYTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(folder):
        servers.append(
            ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
        )
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_file_is_fetched_once(serve, tmp_path):
    Path("a.txt").write_text("text")
    arguments = ("toy", serve(tmp_path), {"a.txt": hashlib.sha256(b"text").hexdigest()})
    download(*arguments)
    Path("a.txt").unlink()
    assert (download(*arguments) / "a.txt").read_text() == "text"


def test_a_wrong_checksum_is_refused_and_not_cached(serve, tmp_path):
    Path("input.txt").write_text("not Shakespeare")
    message = refused("train", "data=shakespeare", f"+data.url={serve(tmp_path)}")
    assert "input.txt has the wrong checksum" in message
    assert list(Path("cache/downloads/shakespeare").iterdir()) == []


def test_a_failed_download_says_which_file_to_put_where(serve, tmp_path):
    message = refused("train", "data=ptb", f"+data.url={serve(tmp_path)}")
    assert all(
        part in message for part in ("ptb.valid.txt", str(tmp_path / "cache/downloads/ptb"), "data.path")
    )


@pytest.mark.corpora
@pytest.mark.parametrize(
    ("name", "folder"), [("ptb", "ptb"), ("shakespeare", "tinyshakespeare"), ("multi30k", "multi30k")]
)
def test_the_checksums_are_those_of_the_real_files(name, folder, serve, corpora):
    log = train(
        f"data={name}",
        f"+data.url={serve(corpora / folder)}",
        "trainer.max_steps=1",
        "trainer.validate=false",
        "trainer.test=false",
        *COMMON,
    ).err
    assert "Downloading" in log


@pytest.mark.corpora
def test_cola_is_fetched_and_split_as_in_glue(serve, corpora):
    model = [one for one in tiny("distilbert") if one.startswith("model")]
    url = f"+data.url={serve(corpora / 'cola')}"
    log = train("experiment=cola", url, *model, "trainer.max_steps=1", *COMMON).err
    assert all(part in log for part in ("Downloading", "train has 8,551 rows", "valid has 1,043 rows"))
