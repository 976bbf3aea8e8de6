"""When the certificates that tailscaled has stored end. Asking tailscaled itself would order those that it lacks."""

import asyncio
import os
from collections.abc import Mapping, Set

from containerboot.base.errors import Refused
from containerboot.base.files import read_file
from containerboot.serve.x509 import validity


def expiries_in(stored: Mapping[str, bytes], domains: Set[str]) -> dict[str, float]:
    """A Secret's keys have the names that the files have."""
    return {domain: valid[1] for domain in domains if (valid := validity(stored.get(f"{domain}.crt", b"")))}


async def expiries_under(state_dir: str, domains: Set[str]) -> dict[str, float]:
    def read() -> dict[str, bytes]:
        directory = os.path.join(state_dir, "certs")
        try:
            names = {f"{domain}.crt" for domain in domains}.intersection(os.listdir(directory))
            return {name: read_file(os.path.join(directory, name)) or b"" for name in names}
        except (OSError, Refused):  # There is none yet.
            return {}

    return expiries_in(await asyncio.to_thread(read), domains)
