"""Downloads from a server on loopback, and the cache."""

import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, refused

from disentangled_io.datasets import SOURCES
from disentangled_io.downloads import download
from disentangled_io.files import cached_images


@pytest.fixture
def server(tiny, monkeypatch):
    """Serves the tiny data set as dSprites, in the way that `server.fault` says."""
    body = tiny.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests += 1
            self.send_response(404 if host.fault == "missing" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write({"cut": body[:999], "altered": body[::-1]}.get(host.fault, body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.fault, host.requests, host.url = None, 0, f"http://127.0.0.1:{host.server_port}/set.npz"
        monkeypatch.setitem(SOURCES, "dsprites", (host.url, hashlib.md5(body).hexdigest()))
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.mark.parametrize("fault, message", [("cut", "broke off"), ("altered", "checksum"), ("missing", "404")])
def test_a_failed_download_leaves_nothing_and_can_be_retried(server, fault, message, tiny):
    server.fault = fault
    said = refused("vaes --dataset dsprites")
    assert message in said and f"{server.url} yourself and put it in data" in said
    assert [path for path in Path().rglob("*set.npz*") if path.suffix != ".lock"] == []
    server.fault = None
    assert len(load("dsprites").train) == len(load("dsprites").train) == 37
    assert server.requests == 2 and Path("data/set.npz").read_bytes() == tiny.read_bytes()


def test_ranks_that_start_together_download_once(server, tiny):
    sha256 = hashlib.sha256(tiny.read_bytes()).hexdigest()
    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(lambda _: download(server.url, sha256, Path("data")), range(4)))
    assert paths == [Path("data/set.npz")] * 4 and server.requests == 1


def test_a_read_only_data_folder_is_left_alone(server):
    Path("data").mkdir(0o555)
    assert len(load("dsprites").train) == 37 and not any(Path("data").iterdir())


def test_offline_the_message_says_what_to_put_where():
    assert "3dshapes.h5 yourself and put it in data" in refused("vaes --dataset shapes3d")


def test_the_cache_is_built_once_and_never_half():
    images, builds = patterned(range(6)), []

    def blocks():
        builds.append(1)
        yield images[:3]
        time.sleep(0.05)
        if len(builds) == 1:
            raise KeyboardInterrupt
        yield images[3:]

    with pytest.raises(KeyboardInterrupt):
        cached_images("key", blocks)
    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(lambda _: cached_images("key", blocks), range(4)))
    assert len(builds) == 2 and all(np.array_equal(store, images) for store in stores)
