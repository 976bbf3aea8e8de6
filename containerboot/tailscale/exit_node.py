"""Following the peer that is this node's exit node."""

import asyncio
from enum import Enum, auto
from typing import NoReturn

from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Changes, Fact
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.tailscale.bus import Bus
from containerboot.tailscale.localapi import ExitNode, LocalApi
from containerboot.tailscale.tailnet import Prefs
from containerboot.tailscale.watchdog import ANSWER_SECONDS, POLL_SECONDS, RECHECK_SECONDS

EXIT_NODE = Source(Topic.ROUTE, "exit node gone")
_EXIT_NODE_IS_GONE = (
    "The exit node is not visible, so its traffic is dropped. Check that it is still in the tailnet, is approved, and"
    " is allowed by the ACLs."
)


class Unseen(Enum):
    """Why there is no exit node to report on."""

    NOT_CHECKED = auto()
    NOT_SET = auto()
    NOT_VISIBLE = auto()
    NO_ANSWER = auto()


async def watch_exit_node(
    api: LocalApi, bus: Bus, seen: Fact[ExitNode | Unseen], troubles: Troubles, *, is_urgent: bool
) -> NoReturn:
    """Keep `seen` current, by polling: to follow one peer on the bus, we would have to follow them all."""
    while True:
        changes = Changes(bus.node, bus.prefs) if is_urgent else Changes()
        seen.set(await _look_for_exit_node(api, bus.prefs.value if bus.node.value else None))
        if seen.value is not Unseen.NO_ANSWER:
            troubles.set(EXIT_NODE, _EXIT_NODE_IS_GONE if seen.value is Unseen.NOT_VISIBLE else "")
        await changes.wait(until_tick(RECHECK_SECONDS if is_urgent else POLL_SECONDS))


async def _look_for_exit_node(api: LocalApi, prefs: Prefs | None) -> ExitNode | Unseen:
    if not (prefs and prefs.has_exit_node):
        return Unseen.NOT_SET if prefs else Unseen.NOT_CHECKED
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await api.exit_node(prefs.exit_node_id) or Unseen.NOT_VISIBLE
    except (Problem, TimeoutError):
        return Unseen.NO_ANSWER
