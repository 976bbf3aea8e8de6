"""Lasting trouble as Kubernetes Events on our Pod, once each."""

import asyncio
import hashlib
import time
from typing import Any, NoReturn

from containerboot.base import log
from containerboot.base.errors import Transient
from containerboot.base.tasks import forever
from containerboot.run.report import Trouble
from containerboot.run.stores import Runtime
from containerboot.settings.model import Settings

LASTING_SECONDS = 30
PASS_SECONDS = 10
MOST_PER_PASS = 5


async def publish_events(runtime: Runtime) -> NoReturn:
    secret = runtime.secret
    assert secret
    published: set[tuple[str, str]] = set()
    while True:
        await asyncio.sleep(PASS_SECONDS)
        troubles = {(trouble.source, trouble.subject): trouble for trouble in runtime.troubles.current()}
        published &= troubles.keys()
        due = [
            key
            for key, each in troubles.items()
            if key not in published and time.time() - each.since >= LASTING_SECONDS
        ]
        try:
            if due and not await secret.allowed("create", "events"):
                log.info("Trouble is not shown as Events, since this Pod's service account may not create them")
                await forever()
            for key in due[:MOST_PER_PASS]:
                await secret.create_event(_event(runtime.settings, secret.namespace, troubles[key]))
                published.add(key)
        except Transient as error:
            log.debug(f"An Event is not published yet: {error}")


def _event(settings: Settings, namespace: str, trouble: Trouble) -> dict[str, Any]:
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
        "reason": f"{trouble.source.split()[0].capitalize()}Trouble",
        "message": trouble.reason[:1024],
        "source": {"component": "containerboot"},
        "firstTimestamp": since,
        "lastTimestamp": now,
        "count": 1,
    }
