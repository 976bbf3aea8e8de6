"""`doctor`'s questions to the API server. A running entrypoint asks them, so `doctor` need not load a second client."""

import asyncio

from containerboot.base.errors import Fatal, Transient
from containerboot.kube.secret import StateSecret
from containerboot.run.report import Permissions

REVIEW_SECONDS = 15


async def review_permissions(secret: StateSecret) -> Permissions:
    try:
        async with asyncio.timeout(REVIEW_SECONDS):
            _, may_patch = await secret.check_access()
            may_create_events = await secret.server.allowed("create", "events")
    except (Transient, TimeoutError) as error:
        return Permissions(unknown=str(error) or f"the API server gave no answer in {REVIEW_SECONDS} s")
    except Fatal as error:
        return Permissions(denied=str(error))
    denied = "" if may_patch else f"{secret.denial(['patch'])} Without it the node cannot report itself."
    return Permissions(denied=denied, may_create_events=may_create_events)
