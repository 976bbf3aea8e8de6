"""The decisions of the converge loop, with no event loop and no clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.progress import Progress, Step


@pytest.fixture
def progress():
    """Plan "a" is written, and its audit is due at 12."""
    progress = Progress()
    assert progress.next_step(0) is Step.WAIT
    progress.wanted = "a"
    assert progress.next_step(0) is Step.WRITE
    progress.note_success(audit_at=12)
    return progress


def test_a_plan_that_is_in_force_is_audited_when_that_is_due_or_asked_for(progress):
    assert progress.next_step(11) is Step.WAIT
    assert progress.next_step(11, audit_is_asked_for=True) is Step.AUDIT
    progress.note_success(audit_at=24)
    assert [progress.next_step(now) for now in (12, 24)] == [Step.WAIT, Step.AUDIT]


def test_a_stream_of_changes_does_not_put_the_audit_off(progress):
    for now in range(1, 12):
        progress.wanted = now
        assert progress.next_step(now) is Step.WRITE
        progress.note_success(audit_at=now + 12)
    assert progress.next_step(12) is Step.AUDIT


def test_after_a_failed_write_even_the_old_plan_is_written_again(progress):
    progress.wanted = "b"
    progress.next_step(1)
    progress.note_failure(retry_at=5, was_writing=True)
    assert progress.next_step(2, audit_is_asked_for=True) is Step.WAIT
    progress.wanted = "a"
    assert (progress.next_step(2), progress.done) == (Step.WRITE, None)


def test_an_audit_that_fails_is_repeated_and_nothing_is_written(progress):
    progress.next_step(12)
    progress.note_failure(retry_at=13, was_writing=False)
    assert (progress.next_step(13), progress.done) == (Step.AUDIT, "a")


@pytest.mark.parametrize("cause", ["stale refusal", "void"])
def test_a_refused_plan_is_tried_at_once_if_its_grounds_change(progress, cause):
    progress.note_failure(retry_at=120, was_writing=True)
    assert progress.next_step(1) is Step.WAIT
    if cause == "void":
        progress.note_void()
    assert progress.next_step(1, refusal_is_stale=cause == "stale refusal") is Step.WRITE


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from(["works", "fails", "is lost", "is voided"]))))
def test_it_never_waits_for_ever_with_a_plan_that_is_not_in_force(history):
    progress = Progress()
    for now, (plan, outcome) in enumerate(history):
        progress.wanted = plan
        if outcome == "is voided":
            progress.note_void()
        step = progress.next_step(now)
        if step is Step.WAIT:
            assert progress.due > now
        elif outcome == "fails":
            progress.note_failure(now + 2, was_writing=step is Step.WRITE)
        else:
            if step is Step.AUDIT and outcome == "is lost":
                progress.note_loss()
            progress.note_success(now + 3)
            assert progress.done == progress.wanted
