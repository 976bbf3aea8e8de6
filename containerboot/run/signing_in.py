"""The steps of boot that give the node its identity: the Secret's reset, the login, and `device_id`."""

import asyncio
from functools import partial
from typing import NoReturn

import msgspec

from containerboot.base import log
from containerboot.base.converge import retry
from containerboot.base.errors import Fatal, Transient
from containerboot.run.loops import Loop, Stored
from containerboot.run.stores import Lasting, Parts
from containerboot.tailscale.login import Authenticator, await_config_login, await_logout, would_use_key_in
from containerboot.tailscale.record import read_record, record_path, write_record
from containerboot.tailscale.state import FLAGS_RECORD


async def reset_secret(parts: Parts, lasting: Lasting) -> Stored:
    """The Secret's keys as they were found; none if there is no Secret."""
    if not (secret := parts.secret):
        return {}
    from containerboot.kube.plan import plan_reset

    async def reset() -> Stored:
        await secret.server.choose_address()
        try:
            stored, may_patch = await secret.check_access()
        except Fatal as error:
            if lasting.has_booted:  # It worked before, so someone is changing the Role.
                raise Transient(str(error)) from None
            raise
        if not may_patch:
            if stored and would_use_key_in(parts.settings, stored) and not lasting.has_booted:
                raise Fatal(f"{secret.denial(['patch'])} It is needed because the auth key is in that Secret.")
            log.warning(f"{secret.denial(['patch'])} Until then the node runs, but does not report itself there.")
        elif stored is not None:
            config = lasting.config.value.value
            await secret.patch(
                plan_reset(parts.settings, parts.prepared.capability, stored, config.auth_key if config else "")
            )
        log.debug("State Secret prepared")
        lasting.secret_is_reset.set(True)
        return stored or {}

    return await retry(lasting.life.troubles, "prepare the state Secret", reset)


async def log_in(
    parts: Parts,
    lasting: Lasting,
    reset: asyncio.Task[Stored],
    deadline: asyncio.Task[NoReturn],
    tasks: asyncio.TaskGroup,
) -> Loop:
    """Return once the node runs, with the loop that deals with a later logout."""
    settings, life = parts.settings, lasting.life
    if lasting.is_off_by_hand:
        log.info("The node was taken down by hand, and stays so until `tailscale up` or a restart")
        await life.bus.node.known()
    if settings.config_dir:
        if why_not := await await_config_login(life.bus):
            await reset
            deadline.cancel()
            await _replace_key(parts, lasting, why_not)
        return partial(_await_config_logout, parts, lasting, reset)

    stored, path = await reset, record_path(settings)
    recorded = await asyncio.to_thread(read_record, path, None) if path else read_record("", stored.get(FLAGS_RECORD))
    authenticator = Authenticator(settings, parts.api, life.bus, life.troubles, life.login_is_put_off, stored)
    plan = await authenticator.log_in(recorded, tasks, is_first=not lasting.has_booted)
    encoded = msgspec.json.encode(plan.record) if plan.record else None
    lasting.flags_record.set(encoded)  # With a Secret, its applier writes it.
    if path and plan.record != recorded:
        await asyncio.to_thread(write_record, path, encoded)
    return authenticator.stay_logged_in


async def _await_config_logout(parts: Parts, lasting: Lasting, reset: asyncio.Task[Stored]) -> NoReturn:
    life = lasting.life
    why = await await_logout(parts.api, life.bus)
    tailnet, config = life.bus.tailnet.value, lasting.config.value.value
    assert tailnet and config
    # On a cached map the next start would reach Running again, and so never ask for a key.
    if tailnet.login_is_refused or (tailnet.health.is_deleted and not config.auth_key):
        await asyncio.shield(reset)
        await _replace_key(parts, lasting, why)
    asks = ", or asks the operator for one" if parts.writable_secret else ""
    raise Fatal(f"{why}. Put a new AuthKey in {parts.prepared.config_path}; the next start logs in with it{asks}.")


async def _replace_key(parts: Parts, lasting: Lasting, why: str) -> NoReturn:
    path, life = parts.prepared.config_path, lasting.life
    if not (secret := parts.writable_secret):
        raise Fatal(f"{why}. Put a valid AuthKey in {path}.")
    from containerboot.features.state_secret import reissue_auth_key

    failed_key = life.loaded_config.value.auth_key if life.loaded_config.value else ""
    await reissue_auth_key(
        parts.api, secret, life.troubles, why=why, failed_key=failed_key, path=path, file=lasting.config
    )


async def write_device_id(parts: Parts, lasting: Lasting, stored: Stored) -> None:
    """Before any rule, so that the operator can delete the device of a proxy whose rules never work."""
    settings, secret = parts.settings, parts.writable_secret
    if lasting.has_booted or not secret:
        return
    from containerboot.kube.plan import pod_fields

    device_id = (await lasting.life.bus.node.known()).id.encode()
    fields = pod_fields(settings, parts.prepared.capability) | {"device_id": device_id}
    if settings.login.once and not settings.config_dir and "authkey" in stored:
        fields["authkey"] = None
    elif stored.get("device_id") == device_id:
        return
    await retry(lasting.life.troubles, "write device_id to the state Secret", partial(secret.patch, fields))
