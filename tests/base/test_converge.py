"""The converge loop."""

import asyncio

import pytest

from containerboot.base.converge import Applier, Tally, converge
from containerboot.base.errors import Fatal, Refused, Transient
from containerboot.base.facts import Fact
from containerboot.base.tasks import first_to_end
from containerboot.base.troubles import Topic, Troubles


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


class Recorder(Applier):
    topic, failure = Topic.FIREWALL, "It failed"

    def __init__(self, *outcomes):
        self.outcomes, self.calls, self.intact = list(outcomes), [], True
        self.number, self.unrelated, self.lock = Fact(0), Fact(0), Fact(True)
        self.inputs, self.refusal_inputs = (self.number, self.unrelated), (self.lock,)
        self.troubles, self.tally = Troubles(), Tally()

    def want(self, number):
        self.number.set(number)

    async def plan(self):
        return self.number.value or None

    async def apply(self, wanted, done):
        self.calls.append((wanted, done))
        if self.outcomes and (outcome := self.outcomes.pop(0)):
            raise outcome

    async def is_intact(self, done):
        was_intact, self.intact = self.intact, True
        return was_intact

    def run(self, script):
        asyncio.run(first_to_end(converge(self, self.troubles, self.tally), script()))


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


def test_a_refused_plan_is_not_tried_again_for_an_unrelated_change():
    applier = Recorder(Refused("never"))
    applier.audit_seconds = 0.001

    async def script():
        applier.want(1)
        await until(applier.troubles.current)
        applier.unrelated.set(1)
        await asyncio.sleep(0.3)
        applier.want(2)
        await until(lambda: not applier.troubles.current())

    applier.run(script)
    assert applier.calls == [(1, None), (2, None)]


@pytest.mark.parametrize("cause", ["what it depends on changes", "time passes"])
def test_a_refused_plan_is_tried_again(cause):
    applier = Recorder(Refused("locked"))
    applier.refusal_retry_seconds = 0.05 if cause == "time passes" else 3600

    async def script():
        applier.want(1)
        await until(applier.troubles.current)
        applier.lock.set(cause == "time passes")
        await until(lambda: not applier.troubles.current())

    applier.run(script)
    assert applier.calls == [(1, None), (1, None)]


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
