"""Learning that the Secret of a shared certificate has changed. Only metadata is asked for, and never a key."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing, suppress
from typing import NoReturn

from containerboot.base.converge import Backoff, until_tick
from containerboot.base.errors import Problem
from containerboot.base.tasks import Job
from containerboot.features import UNHURRIED_SECONDS, Feature
from containerboot.features.certificates.facts import CertificateFacts
from containerboot.features.context import DaemonRun
from containerboot.kube import feed
from containerboot.kube.api import METADATA_ONLY
from containerboot.kube.secret import StateSecret
from containerboot.kube.stream import Stream, version_of
from containerboot.serve.plan import certificate_domains

LONGEST_RETRY_SECONDS = 30


class CertificateSecrets(Feature):
    def __init__(self, facts: CertificateFacts, secret: StateSecret) -> None:
        self._facts = facts
        self._server = secret.server
        group = secret.name.rpartition("-")[0]
        labels = f"tailscale.com/secret-type%3Dcerts,tailscale.com/proxy-group%3D{group}"
        self._stream = Stream(secret.server, feed.SECRETS, f"labelSelector={labels}", METADATA_ONLY)
        self._versions: dict[str, str] = {}  # By domain. A deleted Secret's stays, so that its successor is a change.
        self._polled_at: dict[str, float] = {}

    def daemon_loops(self, run: DaemonRun) -> Iterator[Job]:
        yield self._follow(run)

    async def _follow(self, run: DaemonRun) -> NoReturn:
        await run.served.until(lambda served: served and certificate_domains(served.config))
        await asyncio.sleep(UNHURRIED_SECONDS)
        backoff = Backoff(longest_seconds=LONGEST_RETRY_SECONDS)
        while True:
            began = time.monotonic()
            with suppress(Problem):  # Each certificate is looked at every five minutes all the same.
                if await self._server.allowed("watch", feed.SECRETS):
                    await self._watch()
                else:
                    await self._poll(run, began + feed.REVIEW_SECONDS)
            if time.monotonic() - began > feed.STEADY_SECONDS:
                backoff.reset()
            await asyncio.sleep(backoff.delay(""))

    async def _watch(self) -> None:
        async with aclosing(self._stream.events()) as events:
            async for event in events:
                if event.type in ("ADDED", "MODIFIED"):  # With no Secret, an order could not be stored.
                    domain = event.object.get("metadata", {}).get("name", "")
                    self._versions.setdefault(domain, version_of(event.object))
                    self._note(domain, version_of(event.object))

    async def _poll(self, run: DaemonRun, end: float) -> None:
        """Look at one Secret in each turn, and at one more whose Service is not advertised, as when it is empty."""
        while time.monotonic() < end:
            await asyncio.sleep(until_tick(feed.POLL_SECONDS))
            if not (run.served.value and run.bus.prefs.value):
                continue
            config = run.served.value.config
            self._polled_at = {domain: self._polled_at.get(domain, 0) for domain in certificate_domains(config)}
            waiting = self._polled_at.keys() - certificate_domains(config, run.bus.prefs.value.advertised).keys()
            for domain in {min(each, key=self._polled_at.__getitem__) for each in (self._polled_at, waiting) if each}:
                self._polled_at[domain] = time.monotonic()
                await self._look_at(domain)

    async def _look_at(self, domain: str) -> None:
        if await self._server.allowed("get", feed.SECRETS, domain):
            path = self._server.path(feed.SECRETS, domain)
            status, found = await self._server.request("GET", path, headers=METADATA_ONLY, accepted=(403, 404))
            if status == 200:
                self._note(domain, version_of(found))

    def _note(self, domain: str, version: str) -> None:
        if self._versions.get(domain) != version:
            self._versions[domain] = version
            for changes in (self._facts.secret_changes[domain], self._facts.all_secret_changes):
                changes.set(changes.value + 1)
