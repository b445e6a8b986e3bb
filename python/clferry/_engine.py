"""The process's engine, which is made at its first use, and the devices."""

import dataclasses
from typing import Any

from . import _native

_ROUTES = ("staged", "local", "mapped", "cuda-peer", "amd-peer")
_COMPRESSIONS = ("off", "auto", "always")


@dataclasses.dataclass(frozen=True)
class Settings:
    """The engine's settings. None leaves one to the environment, or else to its default."""

    pinned_budget: int | None = None
    """The most bytes of pinned memory for staging: 128 MiB by default."""
    timeout: float | None = None
    """The seconds for which a device may leave a command unanswered: 60 by default, or math.inf."""
    route: str | None = None
    """The route that every copy between devices must take, such as "staged"."""
    copy_threads: int | None = None
    """How many threads share a copy in host memory: one for each core, up to 12, by default."""
    peer_routes: bool | None = None
    """False turns the peer routes and their probes off."""
    compress: str | None = None
    """When staged copies and messages are compressed: "off" by default, "auto" or "always"."""


@dataclasses.dataclass(frozen=True)
class Device:
    """A device, as `clferry devices` lists it. Sizes are in bytes."""

    index: int
    name: str
    kind: str
    vendor: str
    platform: str
    driver: str
    memory: int
    max_allocation: int
    shares_host_memory: bool
    uuid: str | None
    pci_address: str | None
    has_opencl: bool
    cuda_ordinal: int | None


_settings = Settings()
# It holds at most one engine. `setdefault` picks one if several threads make theirs at once.
_current: dict[None, _native.Engine] = {}


def engine() -> _native.Engine:
    return _current.get(None) or _current.setdefault(None, _make_engine(_settings))


def _make_engine(chosen: Settings) -> _native.Engine:
    if chosen.route not in (None, *_ROUTES):
        raise ValueError(f"{chosen.route!r} is no route. The routes are {', '.join(_ROUTES)}")
    if chosen.compress not in (None, *_COMPRESSIONS):
        raise ValueError(f"compress is {chosen.compress!r}, and must be one of {_COMPRESSIONS}")
    if chosen.timeout is not None and not chosen.timeout > 0:
        raise ValueError("the timeout must be above 0; math.inf turns it off")
    if any(
        value is not None and value < 0 for value in (chosen.pinned_budget, chosen.copy_threads)
    ):
        raise ValueError(f"a setting is negative in {chosen}")
    budget, threads = (
        None if value is None else int(value)
        for value in (chosen.pinned_budget, chosen.copy_threads)
    )
    return _native.Engine(dataclasses.replace(chosen, pinned_budget=budget, copy_threads=threads))


def settings() -> Settings:
    """The settings that `configure` has changed."""
    return _settings


def configure(**changes: Any) -> None:
    """Changes fields of the `Settings`, for all later calls.

    It makes a new engine. Exchanges, transfers and pinned arrays stay with the one that made them.
    """
    global _settings
    chosen = dataclasses.replace(_settings, **changes)
    _current[None], _settings = _make_engine(chosen), chosen


def devices() -> list[Device]:
    """Every OpenCL device, and then the GPUs that only CUDA knows."""
    return [Device(**fields) for fields in _native.devices()]
