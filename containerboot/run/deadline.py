"""TS_BOOT_TIMEOUT."""

import asyncio
import time
from typing import NoReturn

from containerboot.base import log
from containerboot.base.errors import Fatal
from containerboot.run.health import why_not_running
from containerboot.run.stores import Lasting, Life, Parts
from containerboot.settings.model import DEFAULT_BOOT_SECONDS
from containerboot.tailscale.localapi import Status
from containerboot.tailscale.tailnet import State

POLL_SECONDS = 1


async def enforce_deadline(parts: Parts, lasting: Lasting) -> NoReturn:
    """Unless it is set, the time starts again for as long as we wait for a person, or were told to wait."""
    settings, life = parts.settings, lasting.life
    seconds = settings.boot_seconds or DEFAULT_BOOT_SECONDS
    deadline, has_said = time.monotonic() + seconds, False
    while (left := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(left, POLL_SECONDS))
        needs_person = await _needs_person(life)
        if needs_person and not has_said:
            log.info(f"Waiting for a person: {why_not_running(settings, life)}")
            has_said = True
        tailnet = life.bus.tailnet.value
        is_put_off = life.login_is_put_off.value or (tailnet and tailnet.rate_limit)
        if settings.boot_seconds is None and (needs_person or is_put_off):
            deadline = time.monotonic() + seconds
    raise Fatal(
        f"Start-up did not finish within TS_BOOT_TIMEOUT ({seconds:g} s): {_why_stuck(parts, lasting)}."
        " Correct that, or raise TS_BOOT_TIMEOUT."
    )


async def _needs_person(life: Life) -> bool:
    """Only `status` tells: the bus gives the login URL to the client that asked for it, and not to us."""
    status = await life.status_call.result(POLL_SECONDS) if life.bus.tailnet.value else None
    return isinstance(status, Status) and bool(status.auth_url or status.backend_state == State.NeedsMachineAuth.name)


def _why_stuck(parts: Parts, lasting: Lasting) -> str:
    life = lasting.life
    reasons = [trouble.reason.rstrip(".") for trouble in life.troubles.current()]
    tailnet = life.bus.tailnet.value
    has_route = parts.settings.userspace or parts.settings.kill_switch
    if parts.secret and not has_route and tailnet and tailnet.running_node and tailnet.prefs.has_exit_node:
        reasons.append(
            "the exit node takes this Pod's traffic to the API server too. Beside --exit-node, give"
            " --exit-node-allow-lan-access if that is on the Pod's subnet, or else keep state in TS_STATE_DIR"
        )
    if not reasons and parts.secret and not lasting.live_daemon:
        return "the API server has not answered"
    detail = tailnet.health.login_failure if tailnet else ""
    known = reasons or [why_not_running(parts.settings, life), detail]
    return "; ".join(filter(None, known)) or "a step has not answered"
