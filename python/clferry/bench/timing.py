"""Checks a case's result, times it beside its baselines, and prints its row."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[[], Any]
HEADER = f"{'library':9}{'size':>9}  {'work':40}{'baseline':22}{'its µs':>11}{'clferry':>11} speed-up  route"


@dataclasses.dataclass
class Case:
    work: str
    baselines: dict[str, Call]
    """The quickest of them counts."""
    ours: Call
    check: Callable[[Any], bool]
    """It is given what `ours` has returned."""
    prepare: Call = lambda: None
    """It comes before each call, and is not timed."""
    rounds: int | None = None
    """Ranks must all make the same number of calls."""


def size_name(size: int) -> str:
    return f"{size / 1024:.3g} KiB" if size < 1000 << 10 else f"{size / (1 << 20):.4g} MiB"


def _seconds(case: Case) -> list[float]:
    """The median time of each call. They alternate, for half a second and at least seven rounds."""
    calls = [*case.baselines.values(), case.ours]
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + (0.5 if case.rounds is None else 0)
    while len(times[0]) < (case.rounds or 7) or time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            case.prepare()
            began = time.perf_counter()
            result = call()
            own.append(time.perf_counter() - began)
            del result
    return [statistics.median(own) for own in times]


def run(library: str, size: int, cases: Iterator[Case], is_printed: bool = True) -> None:
    start = f"{library:9}{size_name(size):>9}  "
    while True:
        try:
            case = next(cases)
        except StopIteration:
            return
        except Exception as error:  # noqa: BLE001 (each library has its own error for no device)
            print(f"{start}skipped: {str(error).splitlines()[0]}")
            return
        case.prepare()
        result = case.ours()
        if not case.check(result):
            raise SystemExit(f"{start}{case.work}: the result is wrong")
        route = getattr(result, "route", "")
        del result
        *theirs, ours = _seconds(case)
        best, name = min(zip(theirs, case.baselines, strict=True))
        figures = f"{best * 1e6:11.1f}{ours * 1e6:11.1f}{best / ours:8.2f}x"
        if is_printed:
            print(f"{start}{case.work:40}{name:22}{figures}  {route}".rstrip(), flush=True)
