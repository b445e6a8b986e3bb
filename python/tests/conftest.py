"""Two contexts on the first and the last OpenCL device, and ways to hold their queues back."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

os.environ.setdefault("POCL_DEVICES", "pthread pthread")

import numpy as np
import pyopencl as cl
import pytest
from running import CLFERRY, run

needs_gpu = pytest.mark.skipif(
    "all(device.cuda_ordinal is None for device in __import__('clferry').devices())",
    reason="there is no NVIDIA GPU",
)


def pytest_configure():
    # A shell starts a job in the background with SIGINT ignored, and Python then leaves it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)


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
