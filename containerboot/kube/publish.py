"""Showing troubles and notices to the cluster, as Events and as a summary in the state Secret.

A failure here is no trouble itself, or a mere notice could make the node unready.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple, NoReturn

import msgspec

from containerboot import __commit__, __version__
from containerboot.base import log
from containerboot.base.converge import TICK_SECONDS, until_tick
from containerboot.base.errors import Problem, Transient
from containerboot.base.facts import Fact
from containerboot.base.troubles import Trouble, Troubles, notices_among, why_not_ready
from containerboot.kube.api import ApiServer
from containerboot.kube.secret import StateSecret
from containerboot.kube.summary import SUMMARY_KEY, Finding, Summary, fitted, parse_summary, shortened
from containerboot.settings.model import Settings

FIRST_SECONDS = 0.5  # The claims go first.
PASS_SECONDS = TICK_SECONDS
# At each write the operator goes through every Ingress of the group, so writes are kept rare: what passes at once is
# left out, and after a burst there is one write in each period.
SUMMARY_AFTER_SECONDS = 10
BURST = 12
PERIOD_SECONDS = 300
EVENT_AFTER_SECONDS = 30
MOST_PER_PASS = 5
REFUSED_SECONDS = 60  # Before an Event that was refused, or the permission, is tried again.
RENEW_SECONDS = 25 * 60  # The API server drops an Event after an hour, and we may be allowed only to create them.


async def publish_summary(
    settings: Settings,
    secret: StateSecret,
    is_reset: Fact[bool],
    troubles: Troubles,
    daemon_version: Callable[[], str],
) -> NoReturn:
    started = 0 if settings.pod_uid else int(time.time())
    await is_reset.until(bool)
    await asyncio.sleep(FIRST_SECONDS)
    spent_until = 0.0
    while True:
        summary = _summary(settings, troubles.current(), started, daemon_version())
        stored = parse_summary(secret.summary)
        # `fleet` must never call a proxy well for want of a write.
        may_write = _wait_seconds(spent_until) <= 0 or (summary.troubles and not stored.troubles)
        if secret.writable and may_write and summary != stored.without_times():
            spent_after = max(spent_until, time.monotonic()) + PERIOD_SECONDS
            if (wait_seconds := _wait_seconds(spent_after)) > 0:
                now = time.time()
                summary = msgspec.structs.replace(summary, written=int(now), held_until=int(now + wait_seconds))
            try:
                await secret.patch({SUMMARY_KEY: msgspec.json.encode(summary)})
                spent_until = spent_after
            except Problem as error:
                log.debug(f"The summary is not in the state Secret yet: {error}")
        await asyncio.sleep(until_tick(PASS_SECONDS))


def _wait_seconds(spent_until: float) -> float:
    return spent_until - time.monotonic() - (BURST - 1) * PERIOD_SECONDS


def _summary(settings: Settings, current: list[Trouble], started: int, daemon_version: str) -> Summary:
    lasting = [each for each in why_not_ready(current) if time.time() - each.since >= SUMMARY_AFTER_SECONDS]
    notices = notices_among(current)
    findings = [
        Finding(
            each.source.topic.value, each.source.effect.name.lower(), each.subject or each.source.detail, each.reason
        )
        for each in (*lasting, *notices)
    ]
    listed = fitted(findings)
    return Summary(
        version=__version__,
        pod_uid=settings.pod_uid,
        started=started,
        troubles=shortened([each.reason for each in lasting]),
        notices=shortened([each.reason for each in notices]),
        tailscale_version=daemon_version.partition("-")[0],
        commit=__commit__,
        findings=listed,
        unlisted=len(findings) - len(listed),
    )


class _Entry(NamedTuple):
    source: str
    subject: str
    since: float
    renewal: int  # How many times its Event has been made again.


async def publish_events(settings: Settings, server: ApiServer, troubles: Troubles) -> NoReturn:
    not_before: dict[_Entry, float] = {}  # Infinite once its Event is there.
    has_said = False
    while True:
        await asyncio.sleep(until_tick(PASS_SECONDS))
        current = dict(_entries(troubles.current(), time.time()))
        not_before = {entry: not_before.get(entry, 0) for entry in current}
        due = sorted((entry for entry, at in not_before.items() if at <= time.monotonic()), key=not_before.__getitem__)
        try:
            if due and not await server.allowed("create", "events"):
                if not has_said:
                    log.info("Trouble is not shown as Events until this Pod's service account may create them")
                has_said = True
                not_before |= dict.fromkeys(due, time.monotonic() + REFUSED_SECONDS)
                continue
            for entry in due[:MOST_PER_PASS]:
                not_before[entry] = time.monotonic() + REFUSED_SECONDS  # One that fails must not hold up the others.
                event = _event(settings, server.namespace, entry, *current[entry])
                await server.request("POST", server.path("events"), event, accepted=(409,))
                not_before[entry] = float("inf")
        except Transient as error:
            log.debug(f"An Event is not published yet: {error}")


def _entries(troubles: list[Trouble], now: float) -> Iterator[tuple[_Entry, tuple[str, str]]]:
    """Yield each trouble and notice that is due an Event, with that Event's reason and message."""

    def entry(trouble: Trouble, source: str, suffix: str) -> tuple[_Entry, tuple[str, str]]:
        renewal = int((now - trouble.since) // RENEW_SECONDS)
        reason = trouble.source.topic.name.title().replace("_", "") + suffix
        return _Entry(source, trouble.subject, trouble.since, renewal), (reason, trouble.reason)

    for trouble in why_not_ready(troubles):
        if now - trouble.since >= EVENT_AFTER_SECONDS:
            yield entry(trouble, str(trouble.source), "Trouble")
    for notice in notices_among(troubles):
        yield entry(notice, f"{notice.source} notice", "Notice")


def _event(settings: Settings, namespace: str, entry: _Entry, reason: str, message: str) -> dict[str, Any]:
    # The same trouble in the same Pod has the same name, so a restart or a retry adds no second Event.
    renewal = (entry.since, entry.renewal) if entry.renewal else ()
    digest = sha256(repr((settings.pod_uid, entry.source, entry.subject, message, renewal)).encode()).hexdigest()[:16]
    since, now = (time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at)) for at in (entry.since, time.time()))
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
        "metadata": {"name": f"{settings.pod_name[:230]}.{digest}"},
        "involvedObject": pod,
        "type": "Warning",
        "reason": reason,
        "message": message[:1024],
        "source": {"component": "containerboot"},
        "firstTimestamp": since,
        "lastTimestamp": now,
        "count": entry.renewal + 1,
    }
