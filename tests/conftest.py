import os
import socket
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import patterned, without_pictures
from threadpoolctl import threadpool_limits


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_native_bf16():
    """So that `--precision auto` is fp32 on every machine."""
    with mock.patch.object(torch.cpu, "get_capabilities", dict, create=True):
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, cache and seed, and can reach no host but this one."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if host not in ("127.0.0.1", "localhost"):
            raise OSError(f"the tests are offline, and asked for {host}")
        return resolve(host, *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("IPIRM_DATA", raising=False)
    monkeypatch.setenv("IPIRM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


DATA = Path(os.environ["IPIRM_DATA"]).resolve() if os.environ.get("IPIRM_DATA") else None


@pytest.fixture
def real():
    """real("cars3d/raw") is that path under $IPIRM_DATA. The test is skipped if it is not there."""

    def find(name):
        if DATA is None or not (DATA / name).exists():
            pytest.skip(f"needs {name} in $IPIRM_DATA")
        return DATA / name

    return find


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """37 training and 12 test images of three classes."""
    path, labels = tmp_path_factory.mktemp("tiny") / "tiny.npz", np.arange(49) % 3
    images = patterned(labels)
    np.savez(path, x_train=images[:37], y_train=labels[:37], x_test=images[37:], y_test=labels[37:])
    return path


@pytest.fixture
def many_neighbours(monkeypatch):
    """k = 200, which only features with wide clusters pass. The nearest few digits are right before any training."""
    monkeypatch.setattr("common.neighbours_for", lambda *_: 200)


@pytest.fixture
def short_probes(monkeypatch):
    monkeypatch.setattr("eval_transfer.MIN_PROBE_STEPS", 0)


@pytest.fixture
def no_pictures():
    with without_pictures():
        yield
