"""Lasting trouble as Kubernetes Events on our Pod, once each."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from containerboot.base import log
from containerboot.base.converge import until_tick
from containerboot.base.errors import Transient
from containerboot.base.troubles import Trouble
from containerboot.kube.api import ApiServer
from containerboot.settings.model import Settings

LASTING_SECONDS = 30
PASS_SECONDS = 12
MOST_PER_PASS = 5


async def publish_events(settings: Settings, server: ApiServer, current: Callable[[], list[Trouble]]) -> None:
    published: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(until_tick(PASS_SECONDS))
        troubles = {(trouble.source, trouble.subject): trouble for trouble in current()}
        published &= troubles.keys()
        due = [
            key
            for key, each in troubles.items()
            if key not in published and time.time() - each.since >= LASTING_SECONDS
        ]
        try:
            if due and not await server.allowed("create", "events"):
                log.info("Trouble is not shown as Events, since this Pod's service account may not create them")
                return
            for key in due[:MOST_PER_PASS]:
                event = _event(settings, server.namespace, troubles[key])
                await server.request("POST", server.path("events"), event, accepted=(409,))
                published.add(key)
        except Transient as error:
            log.debug(f"An Event is not published yet: {error}")


def _event(settings: Settings, namespace: str, trouble: Trouble) -> dict[str, Any]:
    import hashlib  # It loads OpenSSL, which a proxy without trouble never needs.

    # The same trouble in the same Pod has the same name, so a restart or a retry adds no second Event.
    digest = hashlib.sha256(
        repr((settings.pod_uid, trouble.source, trouble.subject, trouble.reason)).encode()
    ).hexdigest()
    since, now = (time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)) for at in (trouble.since, time.time()))
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "namespace": namespace,
        "name": settings.pod_name,
        "uid": settings.pod_uid,
    }
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{settings.pod_name[:230]}.{digest[:16]}"},
        "involvedObject": pod,
        "type": "Warning",
        "reason": f"{trouble.topic.name.title()}Trouble",
        "message": trouble.reason[:1024],
        "source": {"component": "containerboot"},
        "firstTimestamp": since,
        "lastTimestamp": now,
        "count": 1,
    }
