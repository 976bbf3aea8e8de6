"""The system resolver, which honours /etc/hosts and search domains."""

import asyncio
import socket
from functools import partial

from containerboot.base.addresses import Address, maybe_address
from containerboot.base.errors import Transient
from containerboot.base.tasks import Threads

# Not the loop's own threads, which a silent DNS server would take from the planners.
_threads = Threads(max_workers=8, thread_name_prefix="DNS")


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
        raise Transient(error.strerror or str(error)) from None
    if addresses := frozenset(filter(None, (maybe_address(str(answer[4][0])) for answer in answers))):
        return addresses
    raise Transient("it has no usable address")
