"""The system resolver, which honours /etc/hosts and search domains."""

import asyncio
import socket

from containerboot.base.addresses import Address, maybe_address
from containerboot.base.errors import Transient


async def resolve(name: str, timeout_seconds: float) -> frozenset[Address]:
    try:
        async with asyncio.timeout(timeout_seconds):
            answers = await asyncio.get_running_loop().getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except TimeoutError:
        raise Transient(f"DNS gave no answer in {timeout_seconds:g} s") from None
    except OSError as error:
        raise Transient(error.strerror or str(error)) from None
    if addresses := frozenset(filter(None, (maybe_address(str(answer[4][0])) for answer in answers))):
        return addresses
    raise Transient("it has no usable address")
