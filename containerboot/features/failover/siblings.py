"""Following the state Secrets of the group's other replicas."""

from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import forever, start_loop, task_group
from containerboot.features.failover.plan import Sibling, SiblingMessage
from containerboot.kube.feed import SECRETS, Feed, Keys, WatchState
from containerboot.kube.secret import MOST_REPLICAS, StateSecret
from containerboot.tailscale.state import stored_prefs

RECORD = "containerboot_failover"


class Siblings:
    def __init__(self, secret: StateSecret) -> None:
        self._secret = secret
        self.known: Fact[dict[str, Sibling]] = Fact({})  # By name. In an outage, as they were last seen.
        self.unwatched: Fact[dict[str, str]] = Fact({})  # Why, for each one that exists.

    async def follow(self) -> NoReturn:
        """Follow each replica in order, and one name past the last, since no Role lets us list them."""
        group, _, own = self._secret.name.rpartition("-")
        async with task_group() as tasks:
            for ordinal in (each for each in range(MOST_REPLICAS) if each != int(own)):
                name = f"{group}-{ordinal}"
                feed = Feed(self._secret.server, SECRETS, name, partial(self._on_keys, name))
                start_loop(tasks, feed.follow())
                start_loop(tasks, self._follow_state(name, feed))
                while ordinal > int(own) and not feed.exists:
                    await Changes(self.known).wait()
        await forever()

    def _on_keys(self, name: str, keys: Keys) -> None:
        prefs = stored_prefs(keys) if keys.get("device_fqdn") else None
        message = SiblingMessage()
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            message = msgspec.json.decode(keys.get(RECORD, b"{}"), type=SiblingMessage)
        is_current = prefs and message.pod_uid.encode() == keys.get("pod_uid", b"")
        sibling = Sibling(prefs.advertised if prefs else frozenset(), message if is_current else SiblingMessage())
        self.known.set(self.known.value | {name: sibling})

    async def _follow_state(self, name: str, feed: Feed) -> NoReturn:
        while True:
            changes = Changes(feed.state, feed.why_down)
            if feed.state.value is WatchState.DENIED and not feed.exists:
                self.known.set({each: sibling for each, sibling in self.known.value.items() if each != name})
            others = {each: why for each, why in self.unwatched.value.items() if each != name}
            self.unwatched.set(others | ({name: feed.why_down.value} if feed.exists and feed.why_down.value else {}))
            await changes.wait()
