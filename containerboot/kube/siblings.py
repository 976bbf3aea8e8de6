"""The other replicas of a ProxyGroup, as their state Secrets show them."""

from containerboot.kube.api import ApiServer
from containerboot.kube.secret import read_secret
from containerboot.tailscale.state import stored_prefs

MOST_REPLICAS = 100


async def advertised_by_siblings(server: ApiServer, own_secret: str) -> frozenset[str] | None:
    """The Services of those that run, or None if there is no other replica.

    They are asked for by name, since newer operators grant no `list`. Past the last one, the Role forbids the name.
    """
    group, _, own = own_secret.rpartition("-")
    found: frozenset[str] | None = None
    for ordinal in range(MOST_REPLICAS):
        if ordinal == int(own):
            continue
        stored = await read_secret(server, f"{group}-{ordinal}", absent=(403, 404))
        if stored is None and ordinal > int(own):
            break
        if stored is not None:
            prefs = stored_prefs(stored) if stored.get("device_fqdn") else None
            found = (found or frozenset()) | (prefs.advertised if prefs else frozenset())
    return found
