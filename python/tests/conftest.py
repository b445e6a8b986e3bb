"""Two contexts on the first and the last OpenCL device, and ways to hold their queues back."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

os.environ.setdefault("POCL_DEVICES", "pthread pthread")

import clferry
import numpy as np
import pyopencl as cl
import pytest
from running import CLFERRY, run

needs_gpu = pytest.mark.skipif(
    "all(device.cuda_ordinal is None for device in __import__('clferry').devices())",
    reason="there is no NVIDIA GPU",
)
needs_mpi = pytest.mark.skipif(
    not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")), reason="it needs MPI"
)


def pytest_configure():
    # A shell starts a job in the background with SIGINT ignored, and Python then leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["library", "engine"])
def each_way(request, monkeypatch):
    """Runs a test as it is, and again with the engine in place of the libraries' own short copies."""
    if request.param == "engine":
        monkeypatch.setattr("clferry._own_copies._copier_of", lambda *_: None)
        monkeypatch.setattr("clferry._own_copies.SHORT", -1)
        monkeypatch.setattr("clferry._placement._WORTH_A_MOVE", 0)
    return request.param


@pytest.fixture
def transfers(monkeypatch):
    """The number of moved arrays in each transfer that the engine starts."""
    counts, start = [], clferry._running.Running.start
    monkeypatch.setattr(
        "clferry._running.Running.start",
        lambda running, **how: (counts.append(len(running.ends) // 2), start(running, **how)),
    )
    return counts


def run_exchange(src, dst):
    exchange = clferry.Exchange()
    exchange.add(src, dst)
    return exchange.run()


def wait_for_copy(src, dst):
    return clferry.copy_async(src, dst).wait()


each_call = pytest.mark.parametrize("move", [clferry.copy, wait_for_copy, run_exchange])


def make_queues():
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    return [cl.CommandQueue(cl.Context([device])) for device in (devices[0], devices[-1])]


@pytest.fixture(scope="session")
def queues():
    return make_queues()


@contextlib.contextmanager
def held_fill(queue, array, value):
    """Fills a PyOpenCL array of int32, but only when the block is left or calls what it is given."""
    gate = cl.UserEvent(queue.context)
    filled = cl.enqueue_fill_buffer(
        queue, array.data, np.int32(value), 0, array.nbytes, wait_for=[gate]
    )
    array.add_event(filled)
    queue.flush()

    def release():
        if gate.command_execution_status != cl.command_execution_status.COMPLETE:
            gate.set_status(cl.command_execution_status.COMPLETE)

    try:
        yield release
    finally:
        release()


def launch(ranks, *arguments):
    """Runs a program under `mpiexec`, and returns its output."""
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", *arguments]
    done = subprocess.run(
        command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=180, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_script(code, folder):
    """Runs a program in a fresh interpreter, and returns its output. It must end well and quietly."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]]),
    }
    done = subprocess.run(
        [sys.executable, script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def under(tmp_path):
    """Runs a command under the layer, and gives its result and the report."""

    def run_under(*arguments, **variables):
        done = run(CLFERRY, "run", "--report", tmp_path / "report", *arguments, **variables)
        assert done.returncode == 0, done.stderr
        report = json.loads((tmp_path / "report").read_text())
        return done, report | {one["reason"]: one["calls"] for one in report["reasons"]}

    return run_under
