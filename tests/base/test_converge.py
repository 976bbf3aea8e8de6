"""The converge loop, and faults that the real daemon cannot show on demand."""

import asyncio
import socket
import time
from types import SimpleNamespace

import pytest

from containerboot.base.converge import Applier, Store, Tally, converge
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.http_client import Response
from containerboot.base.http_server import Server
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Troubles
from containerboot.run.snapshot import ServePlan, Snapshot
from containerboot.serve.certificates import keep_certificates
from containerboot.serve.model import parse_serve
from containerboot.tailscale.localapi import LocalApi
from containerboot.tailscale.tailnet import Dns, Tailnet


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


class Recorder(Applier):
    name, failure = "test", "It failed"

    def __init__(self, *outcomes):
        self.outcomes, self.calls, self.intact = list(outcomes), [], True
        self.store, self.troubles, self.tally = Store(Snapshot()), Troubles(), Tally()

    def want(self, number):
        self.store.update(firewall_commits=number)

    def plan(self, snapshot):
        return snapshot.firewall_commits or None

    async def apply(self, wanted, done):
        self.calls.append((wanted, done))
        if self.outcomes and (outcome := self.outcomes.pop(0)):
            raise outcome

    async def is_intact(self, done):
        was_intact, self.intact = self.intact, True
        return was_intact

    def run(self, script):
        asyncio.run(first_to_end(converge(self, self.store, self.troubles, self.tally), script()))


def test_a_burst_is_one_write_and_a_failure_forgets_the_last_success():
    applier = Recorder(None, Transient("busy"))

    async def script():
        for number in (1, 2, 3):
            applier.want(number)
        await until(lambda: applier.calls)
        applier.want(4)
        await until(applier.troubles.current)
        applier.want(3)
        await until(lambda: not applier.troubles.current())

    applier.run(script)
    assert applier.calls == [(3, None), (4, 3), (3, None)]
    assert (applier.tally.runs, applier.tally.failures) == (3, 1)


def test_a_refused_plan_is_not_tried_again_until_it_changes():
    applier = Recorder(Refused("never"))
    applier.audit_seconds = 0.001

    async def script():
        applier.want(1)
        await until(applier.troubles.current)
        applier.store.update(stopping=True)
        await asyncio.sleep(0.3)
        applier.want(2)
        await until(lambda: not applier.troubles.current())

    applier.run(script)
    assert applier.calls == [(1, None), (2, None)]


def test_the_last_plan_is_repaired_while_there_is_no_new_one():
    applier = Recorder()
    applier.audit_seconds = 0.01

    async def script():
        applier.want(1)
        await until(lambda: applier.calls)
        applier.want(0)
        applier.intact = False
        await until(lambda: len(applier.calls) == 2)

    applier.run(script)
    assert (applier.calls, applier.tally.repairs) == ([(1, None), (1, None)], 1)


def test_patience_runs_out():
    applier = Recorder(*[Transient("busy")] * 100)
    applier.patience_seconds = 0.05
    applier.want(1)
    with pytest.raises(Fatal, match="It failed: busy"):
        applier.run(lambda: asyncio.sleep(10))


def test_a_rate_limited_certificate_waits_as_long_as_the_ca_says_and_holds_up_no_other(tmp_path):
    asked = []

    async def daemon(request, hangup):
        asked.append((request.target.split("/")[-1].partition("?")[0], time.time()))
        if "/hangs" in request.target:
            await hangup()
        return Response(429, b"rate limited", [(b"Retry-After", b"1" if len(asked) <= 2 else b"7200")])

    sites = b'{"Services": {"svc:a": {"Web": {"hangs:443": {}, "limited:443": {}}}}}'
    snapshot = Snapshot(tailnet=Tailnet(dns=Dns(("hangs", "limited"))), serve=ServePlan(parse_serve(sites), None))
    path = str(tmp_path / "s")
    runtime = SimpleNamespace(
        store=Store(snapshot),
        troubles=Troubles(),
        api=LocalApi(path),
        certificates={},
        tallies={"certificates": Tally()},
    )

    async def script():
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(path)
        async with await Server(daemon).start(listener):
            await first_to_end(keep_certificates(runtime), until(lambda: runtime.tallies["certificates"].failures == 2))

    asyncio.run(script())
    first, second = (at for domain, at in asked if domain == "limited")
    assert second - first >= 0.99
    assert runtime.certificates["limited"].next_attempt >= second + 7200
