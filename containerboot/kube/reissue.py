"""Login from a config file, and asking the operator for a new auth key when the one in it is no good."""

import asyncio
from typing import NoReturn

from containerboot.base import log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal
from containerboot.kube.plan import REISSUE_MARKER, plan_forget_identity
from containerboot.run.snapshot import Snapshot
from containerboot.run.stores import Runtime
from containerboot.tailscale.tailnet import State

REISSUE_SECONDS = 600


class KeyReissued(Exception):
    """A new key is in the config file. Exit 0, and the restarted container logs in with it."""


def _why_not_logged_in(snapshot: Snapshot) -> str:
    """Never an outage: a needless request makes the operator delete the device."""
    tailnet = snapshot.tailnet
    if tailnet and tailnet.login_is_refused:
        return f"The control server refused the login: {tailnet.refusal.rstrip('.')}"
    if tailnet and tailnet.state is State.NeedsLogin:
        return "The node is logged out, and the config file has no AuthKey that works"
    return ""


async def await_config_login(runtime: Runtime) -> str:
    """Wait until the node runs, or return why it never will."""
    await runtime.store.until(lambda snapshot: snapshot.node or _why_not_logged_in(snapshot))
    return "" if runtime.store.snapshot.node else _why_not_logged_in(runtime.store.snapshot)


async def reissue_auth_key(runtime: Runtime, why: str) -> NoReturn:
    secret, path = runtime.writable_secret, runtime.prepared.config_path
    if secret is None:
        raise Fatal(f"{why}. Put a valid AuthKey in {path}.")
    loaded = runtime.store.snapshot.loaded_config
    failed_key = loaded.auth_key if loaded else ""

    async def ask() -> None:
        await runtime.api.disconnect_control()
        await secret.patch({REISSUE_MARKER: failed_key.encode()})

    async def forget_identity() -> None:
        await secret.patch(plan_forget_identity(await secret.read() or {}))

    runtime.troubles.set("auth key", f"{why}. Waiting for the operator, or a person, to put a new AuthKey in {path}.")
    try:
        async with asyncio.timeout(REISSUE_SECONDS):
            await retry(runtime.troubles, "boot", "ask for a new auth key", ask)
            await runtime.store.until(
                lambda now: now.daemon_config and now.daemon_config.auth_key not in ("", failed_key)
            )
            await retry(runtime.troubles, "boot", "remove the old device from the state Secret", forget_identity)
    except TimeoutError:
        raise Fatal(
            f"{why}, and no new key came in {REISSUE_SECONDS // 60} minutes. Put a valid AuthKey in {path}:"
            " only operator v1.102 and later does so by itself, and only for ProxyGroups."
        ) from None
    finally:
        runtime.troubles.forget("auth key")
    log.info("A new auth key has arrived. Exiting, so that the restarted container logs in with it.")
    raise KeyReissued
