"""Seeded orders of events between an API server, a kubelet and a replica. Versions are numbered as they are written."""

from hypothesis import given
from hypothesis import strategies as st

from containerboot.features.advertising.plan import plan_unserved
from containerboot.features.watch.plan import MOST_VERSIONS, History


class File:
    """Its watch passes versions on in order, as late as it likes. A reading, or a failed one, ends that watch."""

    def __init__(self, first):
        self.versions, self.on_volume, self.watched, self.answers = [first], 0, 0, True
        self.history = History().after_server(first).after_volume(first, is_confirmed=True)

    def step(self, step):
        if step == "kubelet" and self.versions[self.on_volume] != self.versions[-1]:
            self.on_volume = len(self.versions) - 1
        elif step == "slow kubelet" and self.on_volume < len(self.versions) - 1:
            self.on_volume += 1
        else:
            if step == "watch" and self.watched is not None and self.watched < len(self.versions) - 1:
                self.watched += 1
                self.history = self.history.after_server(self.versions[self.watched])
            self.answers ^= step == "outage or its end"
            if step == "reading":
                self.read()
            return
        shown = self.versions[self.on_volume]
        is_confirmed = shown != self.history.newest and self.read()
        self.history = self.history.after_volume(shown, is_confirmed=is_confirmed)

    def read(self):
        self.watched = len(self.versions) - 1 if self.answers else None
        if self.answers:
            self.history = self.history.after_server(self.versions[-1])
        return self.answers


EVENTS = ("kubelet", "slow kubelet", "watch", "watch", "reading")
OF_ANY_KIND = st.lists(st.sampled_from([*EVENTS, "change", "change", "outage or its end"]), max_size=60)


@given(OF_ANY_KIND)
def test_what_is_in_force_is_never_older_than_the_volume(steps):
    file = File(b"0")
    for step in steps:
        if step == "change":
            file.versions.append(b"%d" % len(file.versions))
        file.step(step)
        assert int(file.history.newest) >= file.on_volume


@given(st.lists(st.sampled_from([*EVENTS, "change", "change"]), max_size=60))
def test_while_the_server_answers_a_volume_that_lags_takes_nothing_back(steps):
    file = File(b"0")
    for step in steps:
        before = int(file.history.newest)
        if step == "change":
            file.versions.append(b"%d" % len(file.versions))
        file.step(step)
        assert int(file.history.newest) >= before


@given(st.lists(st.sampled_from([*EVENTS, "outage or its end", b"a", b"b", b"c"]), max_size=60))
def test_content_that_comes_back_is_in_force_once_the_volume_has_it_or_else_readings_go_on(steps):
    file = File(b"a")
    for step in (*steps, "kubelet"):
        if isinstance(step, bytes):
            file.versions.append(step)
        file.step(step)
    assert file.history.newest == file.versions[-1] or file.history.is_ahead_of_volume


@given(st.lists(st.binary(max_size=1), min_size=1, max_size=10))
def test_with_no_server_the_volume_is_followed_also_back_to_earlier_content(contents):
    history = History()
    for content in contents:
        history = history.after_volume(content, is_confirmed=False)
        assert history.newest == content


def test_a_stuck_volume_is_remembered_through_any_number_of_changes():
    history = History().after_server(b"newer").after_volume(b"stuck", is_confirmed=True)
    for number in range(3 * MOST_VERSIONS):
        history = history.after_server(b"%d" % number)
    assert len(history.digests) == MOST_VERSIONS
    assert history.after_volume(b"stuck", is_confirmed=False).newest == b"%d" % number


SERVICES = st.frozensets(st.sampled_from(["svc:a", "svc:b", "svc:c"]))


@given(st.lists(st.tuples(SERVICES, SERVICES), max_size=20))
def test_a_service_is_advertised_only_once_it_is_served_and_then_for_as_long_as_it_is_listed(steps):
    advertised = frozenset()
    for listed, served in steps:
        before, advertised = advertised, listed - plan_unserved(listed, advertised, served)
        assert advertised - before <= served
        assert listed & (served | before) <= advertised <= listed
