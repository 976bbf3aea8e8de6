"""Choosing between a volume and the API server."""

from hypothesis import given
from hypothesis import strategies as st

from containerboot.features.watch.plan import MOST_VERSIONS, History

STEPS = st.lists(st.sampled_from(["change", "kubelet", "restart"]) | st.integers(0, 3), max_size=40)


@given(STEPS)
def test_a_volume_that_lags_never_takes_a_watched_file_back(steps):
    """A number writes content that may have been there before."""
    versions, on_volume = [b"first"], 0
    history = History().after_server(versions[0])
    for step in steps:
        if step == "kubelet":
            on_volume = min(on_volume + 1, len(versions) - 1)
        elif step == "restart":
            history = History(None, history.digests)
        else:
            versions.append(b"new %d" % len(versions) if step == "change" else b"%d" % step)
            history = history.after_server(versions[-1])
        history = history.after_volume(versions[on_volume])
        assert history.newest == versions[-1] or (history.newest is None and versions[on_volume] != versions[-1])


@given(st.lists(st.binary(max_size=1), min_size=1, max_size=10))
def test_with_no_watch_the_volume_is_followed_also_back_to_earlier_content(contents):
    history = History().after_server(b"watched").after_volume(b"watched")
    for content in contents:
        history = history.after_volume(content)
        assert history.newest == content


def test_a_stuck_volume_is_remembered_through_any_number_of_changes():
    history = History().after_server(b"newer").with_missed(b"stuck")
    for number in range(3 * MOST_VERSIONS):
        history = history.after_server(b"%d" % number)
    assert len(history.digests) == MOST_VERSIONS
    assert history.after_volume(b"stuck").newest == b"%d" % number
