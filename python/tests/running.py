"""Starts programs for the tests of `clferry run`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CLFERRY = shutil.which("clferry", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")


def run(*command, **variables):
    environment = os.environ | variables
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=60, check=False
    )


def beneath(orders):
    """The variables that put the test layer between ours and the driver."""
    path = os.environ.get("TEST_LAYER_PATH") or pytest.skip("scripts/python sets TEST_LAYER_PATH")
    return {"OPENCL_LAYERS": path, "TEST_LAYER": orders}
