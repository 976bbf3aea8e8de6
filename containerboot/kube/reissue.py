"""Asking the operator for a new auth key, when the one in the config file is no good."""

import asyncio
from typing import NoReturn

from containerboot.base import log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal
from containerboot.base.facts import Fact
from containerboot.base.mounted import Loaded
from containerboot.base.troubles import Source, Topic, Troubles
from containerboot.kube.plan import REISSUE_MARKER, plan_forget_identity
from containerboot.kube.secret import StateSecret
from containerboot.tailscale.config_model import DaemonConfig
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.process import CleanExit

REISSUE_SECONDS = 600
SOURCE = Source(Topic.AUTH, "key")


async def reissue_auth_key(
    api: LocalApi,
    secret: StateSecret,
    troubles: Troubles,
    *,
    why: str,
    failed_key: str,
    path: str,
    file: Fact[Loaded[DaemonConfig]],
) -> NoReturn:
    """Never for an outage or a rate limit: the operator answers by deleting the device."""

    async def ask() -> None:
        await api.disconnect_control()
        await secret.patch({REISSUE_MARKER: failed_key.encode()})

    async def forget_identity() -> None:
        await secret.patch(plan_forget_identity(await secret.keys()))

    troubles.set(SOURCE, f"{why}. Waiting for the operator, or a person, to put a new AuthKey in {path}.")
    try:
        async with asyncio.timeout(REISSUE_SECONDS):
            await retry(troubles, "ask for a new auth key", ask)
            await file.until(lambda loaded: loaded.value and loaded.value.auth_key not in ("", failed_key))
            await retry(troubles, "remove the old device from the state Secret", forget_identity)
    except TimeoutError:
        raise Fatal(
            f"{why}, and no new key came in {REISSUE_SECONDS // 60} minutes. Put a valid AuthKey in {path}: the"
            " operator does so by itself from v1.102 for ProxyGroups, and from v1.104 for PeerRelays."
        ) from None
    log.info("A new auth key has arrived. Exiting, so that the restarted container logs in with it.")
    raise CleanExit
