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
from containerboot.base.notices import Notice
from containerboot.base.troubles import Trouble
from containerboot.kube.secret import StateSecret
from containerboot.kube.summary import KEY, Summary, shortened
from containerboot.settings.model import Settings

FIRST_SECONDS = 0.5  # The claims go first.
PASS_SECONDS = 12
LASTING_SECONDS = 10  # Each write wakes the operator, so what passes at once is left out.


async def publish_summary(
    settings: Settings,
    secret: StateSecret,
    is_reset: Fact[bool],
    waiting: Callable[[], list[Trouble]],
    notices: Callable[[], list[Notice]],
) -> NoReturn:
    started = 0 if settings.pod_uid else int(time.time())
    await is_reset.until(bool)
    await asyncio.sleep(FIRST_SECONDS)
    while True:
        troubles = shortened([each.reason for each in waiting() if time.time() - each.since >= LASTING_SECONDS])
        summary = Summary(__version__, settings.pod_uid, started, troubles, shortened([n.reason for n in notices()]))
        if secret.writable and (encoded := msgspec.json.encode(summary)) != secret.summary:
            try:
                await secret.patch({KEY: encoded})
            except Problem as error:
                log.debug(f"The summary is not in the state Secret yet: {error}")
        await asyncio.sleep(until_tick(PASS_SECONDS))
