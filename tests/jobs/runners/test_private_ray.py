"""Connecting to a stand-in for Ray, with and without its private switch. No Ray is started."""

import os
import sys
from types import SimpleNamespace

import pytest

from framebank.errors import FramebankError
from framebank.jobs.runners.private_ray import connected

CONSTANTS = "ray._private.ray_constants"


@pytest.fixture
def calls(monkeypatch):
    calls = []

    def init(address, **_):
        os.environ["SET_BY_RAY"] = "1"
        calls.append(address)

    ray = SimpleNamespace(is_initialized=lambda: False, init=init, shutdown=lambda: calls.append("shutdown"))
    monkeypatch.setitem(sys.modules, "ray", ray)
    return calls


@pytest.mark.parametrize("constants", [None, SimpleNamespace()], ids=["no module", "no switch"])
def test_without_the_switch_a_private_ray_is_refused_and_a_cluster_is_joined(calls, monkeypatch, constants):
    monkeypatch.setitem(sys.modules, CONSTANTS, constants)
    with pytest.raises(FramebankError, match="Run without `ray`"), connected("local"):
        pass
    assert calls == []
    with connected("auto"):
        pass
    assert calls == ["auto", "shutdown"]


def test_the_switch_and_the_environment_are_restored(calls, monkeypatch):
    constants = SimpleNamespace(ENABLE_RAY_CLUSTER=True)
    monkeypatch.setitem(sys.modules, CONSTANTS, constants)
    home = os.environ.get("HOME")
    with connected("local"):
        assert constants.ENABLE_RAY_CLUSTER is False
        assert os.environ.get("HOME") == home
        assert "SET_BY_RAY" not in os.environ
    assert constants.ENABLE_RAY_CLUSTER is True
    assert calls == ["local", "shutdown"]


def test_auto_without_a_running_ray_says_what_to_do(calls):
    def init(**_):
        raise ConnectionError("Could not find any running Ray instance. Please set the `--address` flag")

    sys.modules["ray"].init = init
    with pytest.raises(FramebankError, match=r"no running Ray was found .* or pass ray='local'"), connected("auto"):
        pass
