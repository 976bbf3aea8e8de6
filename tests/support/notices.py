"""Waiting for a notice in a lab container that has metrics on."""

from tests.support.waiting import eventually


def _of_kind(container, kinds):
    return [each for each in container.report()["notices"] if each["kind"] in kinds]


def _counted(container, kind):
    return sum(value for name, value in container.metrics().items() if name.startswith(f'notices{{kind="{kind}"'))


def await_notice(container, kind, text):
    """It must be logged once and counted, and leave the node ready."""
    (notice,) = eventually(lambda: _of_kind(container, [kind]), 45, 0.5)
    assert text in notice["reason"]
    assert _counted(container, kind) == 1
    eventually(lambda: container.log.count(f"notice: {notice['reason']}") == 1)
    container.await_ready()


def await_no_notice(container, *kinds):
    eventually(lambda: not _of_kind(container, kinds), 45, 0.5)
    assert [_counted(container, kind) for kind in kinds] == [0] * len(kinds)
