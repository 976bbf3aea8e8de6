"""The system resolver, which honours /etc/hosts and search domains."""

import asyncio
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

from containerboot.base.addresses import Address, maybe_address
from containerboot.base.converge import Backoff, until_tick
from containerboot.base.errors import Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import Threads

# Not the loop's own threads, which a silent DNS server would take from the planners.
_threads = Threads(max_workers=8, thread_name_prefix="DNS")
DENIALS = 5  # A DNS server that has just started may deny a name that exists.


class NoSuchName(Transient):
    """DNS has answered, and says that the name has no address."""


class Lookup(NamedTuple):
    """What is known of a name that is looked up again and again."""

    addresses: frozenset[Address] | None = None  # The last answer outlives an outage. Empty once the name is gone.
    failure: str = ""
    denials: int = 0  # In a row.


async def follow_name(
    name: str,
    answer: Fact[Lookup],
    every_seconds: Callable[[Lookup], float],
    timeout_seconds: float,
    longest_retry_seconds: float,
) -> NoReturn:
    """Keep `answer` at a name's last good addresses, and its last failure."""
    backoff = Backoff(min(1, longest_retry_seconds), longest_retry_seconds)
    while True:
        answer.set(await look_up_again(name, answer.value, timeout_seconds))
        if answer.value.failure:
            await asyncio.sleep(backoff.delay(answer.value.failure))
        else:
            backoff.reset()
            await asyncio.sleep(until_tick(every_seconds(answer.value)))


async def look_up_again(name: str, before: Lookup, timeout_seconds: float) -> Lookup:
    try:
        return Lookup(await resolve(name, timeout_seconds))
    except NoSuchName as error:
        denials = before.denials + 1
        return Lookup(frozenset() if denials >= DENIALS else before.addresses, str(error), denials)
    except Transient as error:
        return Lookup(before.addresses, str(error))


async def resolve(name: str, timeout_seconds: float) -> frozenset[Address]:
    if address := maybe_address(name):
        return frozenset({address})
    try:
        async with asyncio.timeout(timeout_seconds):
            look_up = partial(socket.getaddrinfo, name.encode(), None, type=socket.SOCK_STREAM)
            answers = await asyncio.get_running_loop().run_in_executor(_threads, look_up)
    except TimeoutError:
        raise Transient(f"DNS gave no answer in {timeout_seconds:g} s") from None
    except OSError as error:
        kind = NoSuchName if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA) else Transient
        raise kind(error.strerror or str(error)) from None
    if addresses := frozenset(filter(None, (maybe_address(str(answer[4][0])) for answer in answers))):
        return addresses
    raise Transient("it has no usable address")
