"""The build backend: maturin, with the programs that it cannot put in a wheel beside a module."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

# maturin puts this folder in the wheel, and an installer puts its parts under the environment.
DATA = Path("clferry._native.data")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    """Builds the wheel. As for the scripts, PROFILE=dev builds quicker and runs slower."""
    profile = os.environ.get("PROFILE", "release")
    profile = profile if profile == "dev" else "release"
    built = Path(os.environ.get("CARGO_TARGET_DIR", "target"), profile.replace("dev", "debug"))
    features = ["--features", "clferry/cuda"] if sys.platform == "linux" else []
    subprocess.run(["cargo", "build", "--locked", "--profile", profile, *features], check=True)
    shutil.rmtree(DATA, ignore_errors=True)
    try:
        (DATA / "scripts").mkdir(parents=True)
        shutil.copy(built / ("clferry.exe" if os.name == "nt" else "clferry"), DATA / "scripts")
        if sys.platform == "linux":
            (DATA / "data/lib").mkdir(parents=True)
            shutil.copy(built / "libclferry_layer.so", DATA / "data/lib")
        settings = {"build-args": f"--locked --profile {profile}", **(config_settings or {})}
        return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))
    finally:
        shutil.rmtree(DATA)
