"""Downloads from a server on loopback, and the cache."""

import errno
import gc
import hashlib
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import load, patterned, refused, run, save_images

from disentangled_io.base import cache_entry, cached_images
from disentangled_io.downloads import download
from disentangled_io.named import SOURCES


@pytest.fixture
def tiny():
    np.savez("tiny.npz", imgs=patterned(range(46))[..., 0], latents_classes=np.arange(46 * 6).reshape(46, 6) % 5)
    return Path("tiny.npz")


@pytest.fixture
def server(tiny, monkeypatch):
    """Serves a tiny dSprites, in the way that `server.fault` says."""
    body = tiny.read_bytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.requests += 1
            self.send_response(404 if host.fault == "missing" else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if host.fault == "stalled":
                return time.sleep(1)
            self.wfile.write({"cut": body[:999], "altered": body[::-1]}.get(host.fault, body))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.fault, host.requests, host.url = None, 0, f"http://127.0.0.1:{host.server_port}/set.npz"
        monkeypatch.setitem(SOURCES, "dsprites", (host.url, hashlib.md5(body).hexdigest()))
        threading.Thread(target=host.serve_forever, args=(0.01,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.mark.parametrize(
    "fault, message", [("cut", "broke off"), ("altered", "checksum"), ("missing", "404"), ("stalled", "timed out")]
)
def test_a_failed_download_leaves_nothing_and_can_be_retried(server, fault, message, tiny, monkeypatch):
    monkeypatch.setattr("disentangled_io.downloads.STALLED", 0.5 if fault == "stalled" else 60)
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

    def blocks(_):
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


def test_a_folders_new_entry_replaces_its_old_one_unless_that_is_in_use():
    def entries_after(count, *flags):
        save_images(f"photos/{count}", patterned(range(count), seed=count))
        data = load("photos", *flags)
        gc.collect()
        return len(list(Path("cache").glob("*/*.uint8"))), data

    count, in_use = entries_after(5)
    assert count == 1 and entries_after(6)[0] == 2 and len(in_use.train.images()) == len(in_use.train)
    del in_use
    gc.collect()
    assert entries_after(7)[0] == 1
    assert entries_after(7, "--image-size 8")[0] == 2


def test_waiting_for_a_lock_prints_a_line(monkeypatch):
    said = queue.Queue()
    monkeypatch.setattr("builtins.print", lambda line, **_: said.put(line))

    def enter():
        with cache_entry("entry"):
            return "entered"

    with ThreadPoolExecutor(1) as pool:
        with cache_entry("entry"):
            waiting = pool.submit(enter)
            assert said.get(timeout=60).startswith("Waiting for another process") and not waiting.done()
        assert waiting.result() == "entered"


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524])
def test_a_killed_job_resumes_where_there_are_no_locks(code, monkeypatch, capsys, no_pictures):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    save_images("photos", patterned(range(9)))
    command = "simclr_ipirm --dataset photos --arch mlp --partition none --out run --resume --epochs"
    run(command, 1)
    for lock in [Path("run/run.lock"), *Path("cache").glob("*.lock")]:
        lock.write_text("4242\nanother-node\n")  # as filelock's fallback leaves them
    dead, live = Path("run/.checkpoint.pt.0123.partial"), Path("run/.checkpoint.pt.4567.partial")
    dead.touch(), live.touch(), os.utime(dead, (0, 0))
    run(command, 2)
    said = capsys.readouterr().out
    assert "has no locks" in said and "epoch 2/2" in said and list(Path("run").glob(".*partial")) == [live]


def test_only_a_stale_partial_of_the_cache_is_deleted():
    for name in ("dead", "live"):
        Path(f"cache/.key.{name}.partial/inner").mkdir(parents=True)
        for path in [*Path("cache").glob(f".key.{name}.partial"), Path("cache/.key.dead.partial/inner")]:
            os.utime(path, (0, 0))
    cached_images("key", lambda _: [patterned([0])])
    assert [path.name for path in Path("cache").glob(".*")] == [".key.live.partial"]


@pytest.mark.parametrize("damage", [lambda content: content[: len(content) // 2], lambda content: content[::-1], None])
def test_a_damaged_cache_entry_of_any_kind_is_rebuilt(damage, no_pictures):
    for label in range(2):
        save_images(f"photos/{label}", patterned([label] * 10, seed=label))
    commands = "supervised --arch mlp --epochs 1", "eval_transfer --protocol knn --checkpoint supervised-0"

    def results(turn):
        return [run(command, "--dataset photos --out", f"{command.split()[0]}-{turn}") for command in commands]

    first, files = results(0), list(Path("cache").glob("*/[!.]*"))
    assert {path.suffix for path in files} == {".json", ".npz", ".npy", ".uint8"}
    for turn, suffix in enumerate(sorted({path.suffix for path in files}), 1):
        for path in [path for path in files if path.suffix == suffix]:
            path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        assert results(turn) == first
