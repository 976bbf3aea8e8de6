"""Background loops."""

import asyncio

import pytest

from containerboot.base.tasks import LoopDied, first_to_end, forever, start_loop, task_group


async def follow_siblings():
    anothers = asyncio.create_task(forever())
    anothers.cancel()
    await anothers


def test_a_loop_that_is_cancelled_along_with_what_it_awaits_is_named():
    async def supervise():
        async with task_group() as tasks:
            start_loop(tasks, follow_siblings(), "Failover")

    with pytest.raises(LoopDied, match="follow_siblings of Failover"):
        asyncio.run(supervise())
    with pytest.raises(LoopDied, match="follow_siblings"):
        asyncio.run(first_to_end(follow_siblings(), forever()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("has_begun", [True, False])
def test_a_loop_that_is_stopped_on_purpose_is_no_bug(has_begun):
    async def supervise():
        async with task_group() as tasks:
            task = start_loop(tasks, first_to_end(forever(), forever()) if has_begun else forever())
            if has_begun:
                await asyncio.sleep(0.01)
            task.cancel()
        return task

    assert asyncio.run(supervise()).cancelled()
