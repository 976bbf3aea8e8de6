"""The names that CONTAINERBOOT_SERVE sends traffic to. tailscaled looks up its own, but a UDP rule needs an address."""

import asyncio
from collections.abc import Mapping
from typing import NoReturn

from containerboot.base import sockets
from containerboot.base.addresses import Address
from containerboot.base.converge import until_tick
from containerboot.base.errors import Transient
from containerboot.base.facts import Changes, Fact
from containerboot.base.resolver import resolve
from containerboot.base.troubles import Kind, Notices, Source, Topic, Troubles
from containerboot.settings.model import Settings
from containerboot.settings.serve_words import SETTING, Word
from containerboot.tailscale.tailnet import Node

FOLLOW_SECONDS = 3  # Docker gives a container that is made again another address.
LOOK_SECONDS = 60
LOOKUP_SECONDS = 3
UNRESOLVED, OWN = Source(Topic.DNS, "target"), Source(Topic.SERVE, "target")


async def follow_targets(
    settings: Settings,
    node: Fact[Node | None],
    targets: Fact[Mapping[str, frozenset[Address]] | None],
    troubles: Troubles,
    notices: Notices,
) -> NoReturn:
    """`targets` gets the last answer for each name of a UDP word."""
    words = {word.target_name: word for word in (*settings.serve_words, *settings.udp_words) if word.target_name}
    for_udp = {word.target_name for word in settings.udp_words if word.target_name}
    while True:
        own, changes = set((await node.known()).addresses), Changes(node)
        answers = dict(zip(words, await asyncio.gather(*map(_look_up, words)), strict=True))
        found = {name: answer for name, answer in answers.items() if not isinstance(answer, str)}
        targets.set({**(targets.value or {}), **{name: found[name] for name in for_udp & found.keys()}})
        fix = "Start that container, on a network that this one is on."
        unresolved = {
            name: f"{SETTING} has {words[name]}, but {name} does not resolve: {answers[name]}. {fix}"
            for name in for_udp - found.keys()
        }
        troubles.report(UNRESOLVED, unresolved, gist="unresolved")
        looped = {name for name, addresses in found.items() if addresses & own}
        troubles.report(OWN, {name: _own_name(words[name], "its tailnet name") for name in looped})
        local = {
            name for name, addresses in found.items() if name not in looped and any(map(sockets.is_local, addresses))
        }
        notices.report(Kind.TARGET, {name: _own_name(words[name], "this container's host name") for name in local})
        await changes.wait(until_tick(FOLLOW_SECONDS if for_udp or looped else LOOK_SECONDS))


async def _look_up(name: str) -> frozenset[Address] | str:
    try:
        return await resolve(name, LOOKUP_SECONDS)
    except Transient as error:
        return str(error)


def _own_name(word: Word, why: str) -> str:
    return (
        f"{SETTING} has {word}, but {word.host} resolves to this node itself, being {why}. Give the app's container"
        f" another name; or, if it shares this network, write {word._replace(host='')}"
    )
