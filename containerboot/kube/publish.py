"""Keeping our summary in the state Secret. A failure here is no trouble, or a notice could make the node unready."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

import msgspec

from containerboot import __version__
from containerboot.base import log
from containerboot.base.converge import until_tick
from containerboot.base.errors import Problem
from containerboot.base.facts import Fact
from containerboot.base.troubles import Notice, Trouble
from containerboot.kube.secret import StateSecret
from containerboot.kube.summary import KEY, Summary, shortened
from containerboot.settings.model import Settings

FIRST_SECONDS = 0.5  # The claims go first.
PASS_SECONDS = 12
# At each write the operator goes through every Ingress of the group, so writes are kept rare: what passes at once is
# left out, and after a burst there is one write in each period.
LASTING_SECONDS = 10
BURST, PERIOD_SECONDS = 6, 600


async def publish_summary(
    settings: Settings,
    secret: StateSecret,
    is_reset: Fact[bool],
    waiting: Callable[[], list[Trouble]],
    notices: Callable[[], list[Notice]],
    daemon_version: Callable[[], str],
) -> NoReturn:
    started = 0 if settings.pod_uid else int(time.time())
    await is_reset.until(bool)
    await asyncio.sleep(FIRST_SECONDS)
    spent_until, says_well = 0.0, True
    while True:
        troubles = shortened([each.reason for each in waiting() if time.time() - each.since >= LASTING_SECONDS])
        noticed, version = shortened([each.reason for each in notices()]), daemon_version().partition("-")[0]
        encoded = msgspec.json.encode(Summary(__version__, settings.pod_uid, started, troubles, noticed, version))
        # `fleet` must never call a proxy well for want of a write.
        may_write = spent_until - time.monotonic() <= (BURST - 1) * PERIOD_SECONDS or (says_well and troubles)
        if secret.writable and may_write and encoded != secret.summary:
            try:
                await secret.patch({KEY: encoded})
                spent_until, says_well = max(spent_until, time.monotonic()) + PERIOD_SECONDS, not troubles
            except Problem as error:
                log.debug(f"The summary is not in the state Secret yet: {error}")
        await asyncio.sleep(until_tick(PASS_SECONDS))
