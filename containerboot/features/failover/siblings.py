"""Following the state Secrets of the group's other replicas."""

from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec

from containerboot.base.facts import Changes, Fact
from containerboot.base.tasks import forever, start_loop, task_group
from containerboot.features.failover.plan import Message, Sibling
from containerboot.kube.feed import SECRETS, Access, Feed, Keys
from containerboot.kube.plan import FAILOVER_KEY
from containerboot.kube.secret import MOST_REPLICAS, StateSecret
from containerboot.tailscale.state import stored_prefs


def read_sibling(keys: Keys) -> Sibling:
    prefs = stored_prefs(keys) if keys.get("device_fqdn") else None
    message = Message()
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        message = msgspec.json.decode(keys.get(FAILOVER_KEY, b"{}"), type=Message)
    return Sibling(prefs.advertised, message) if prefs else Sibling(frozenset(), Message())


class Siblings:
    def __init__(self, secret: StateSecret) -> None:
        self._secret = secret
        self.known: Fact[dict[str, Sibling]] = Fact({})  # By name. In an outage, as they were last seen.
        self.unseen: Fact[dict[str, str]] = Fact({})  # Why, for each known one whose Secret cannot be read now.

    async def follow(self) -> NoReturn:
        """Follow each replica in order, and one name past the last, since no Role lets us list them."""
        group, _, own = self._secret.name.rpartition("-")
        async with task_group() as tasks:
            for ordinal in (each for each in range(MOST_REPLICAS) if each != int(own)):
                name = f"{group}-{ordinal}"
                feed = Feed(self._secret.server, SECRETS, name, partial(self._on_keys, name))
                start_loop(tasks, feed.follow())
                start_loop(tasks, self._follow_access(name, feed))
                while ordinal > int(own) and name not in self.known.value:
                    await Changes(self.known).wait()
        await forever()

    def _on_keys(self, name: str, keys: Keys) -> None:
        self.known.set(self.known.value | {name: read_sibling(keys)})

    async def _follow_access(self, name: str, feed: Feed) -> NoReturn:
        while True:
            changes = Changes(feed.access)
            if feed.access.value is Access.DENIED:
                self.known.set({each: sibling for each, sibling in self.known.value.items() if each != name})
            others = {each: why for each, why in self.unseen.value.items() if each != name}
            is_unseen = name in self.known.value and feed.access.value is Access.UNREACHABLE
            self.unseen.set(others | ({name: feed.why_no_watch.value} if is_unseen else {}))
            await changes.wait()
