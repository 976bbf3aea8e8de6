"""What a life runs."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from containerboot.base.converge import Applier, converge
from containerboot.base.tasks import Job, first_to_end
from containerboot.run.stores import Lasting

Stored = Mapping[str, bytes]  # The state Secret's keys, as its reset found them.
Loop = Callable[[], Job]


async def until_stopping(lasting: Lasting, loop: Loop) -> None:
    """For a loop that would undo the drain, or start tailscaled again."""
    await first_to_end(loop(), lasting.stopping.until(bool))


def keep(lasting: Lasting, applier: Applier[Any]) -> Loop:
    return partial(converge, applier, lasting.life.troubles, lasting.tallies[applier.topic])
