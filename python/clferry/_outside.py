"""Orders an array library's own use of an end with the engine's transfers, which know nothing of it."""

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from ._arrays.end import End
from ._engine import engine
from ._errors import FAILURES

if TYPE_CHECKING:
    from ._running import Running


class OutsideUse(NamedTuple):
    addresses: range
    is_written: bool
    stream: int


# The runs in flight that have ends `outside` the engine's order, oldest first.
outside_uses: dict["Running", None] = {}


def runs_outside_on(end: End) -> list["Running"]:
    """The runs whose use outside the order must come before this use of the end, oldest first."""
    if not outside_uses or end.queue is not None:
        return []
    own = end.addresses

    def conflicts(used: OutsideUse) -> bool:
        # A transfer follows the kernels of its own stream.
        matters = used.is_written or end.is_written and end.place[0] != used.stream
        return matters and used.addresses.start < own.stop and own.start < used.addresses.stop

    return [running for running in list(outside_uses) if any(map(conflicts, running.outside))]


def finish_outside_uses(end: End) -> None:
    for running in runs_outside_on(end):
        with contextlib.suppress(*FAILURES):
            running.wait(None)


def is_in_use(end: End) -> bool:
    """Whether `wait_in_order` would wait for a transfer, which may itself be waiting for the caller."""
    return engine().is_in_use((*end.place[:2], end.addresses.start, 0), end.span, end.is_written)


def wait_in_order(end: End) -> None:
    """Waits for the engine's earlier work that conflicts with a use of this host or CUDA memory."""
    engine().wait_for((*end.place[:2], end.addresses.start, 0), end.span, end.is_written)


def finish_earlier_work(end: End) -> None:
    """Comes before a library uses the end's memory."""
    finish_outside_uses(end)
    wait_in_order(end)
