"""Replicas that take turns in any order, each seeing its siblings as they were when its round began."""

from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from containerboot.features.failover.plan import (
    ServiceState,
    Sibling,
    SiblingMessage,
    after_probes,
    message_for_siblings,
)

SERVICE, BACKEND = "svc:db", "tcp://10.43.0.30:5432"


class Group:
    def __init__(self, size):
        self.states, self.messages = [ServiceState()] * size, [SiblingMessage()] * size
        self.seen, self.now, self._nonces = [[]] * size, 0.0, count()

    def advertised(self, number):
        return frozenset() if self.states[number].is_withdrawn else frozenset({SERVICE})

    def look(self, number):
        others = (each for each in range(len(self.messages)) if each != number)
        self.seen[number] = [Sibling(self.advertised(each), self.messages[each]) for each in others]

    def probe(self, number, is_up):
        down, reached = ((), frozenset({BACKEND})) if is_up else ((BACKEND,), frozenset())
        advertised, nonce = self.advertised(number), str(next(self._nonces))
        self.states[number] = after_probes(self.states[number], SERVICE, down, self.seen[number], self.now, nonce)
        self.messages[number] = message_for_siblings(
            "", {SERVICE: self.states[number]}, advertised, reached, self.seen[number]
        )

    def run(self, seconds, is_up, alive=None):
        """Return whether the first replica has withdrawn, after each round."""
        history, end = [], self.now + seconds
        while self.now < end:
            self.now += 4
            for number in alive or range(len(self.messages)):
                self.look(number)
                self.probe(number, is_up(number, self.now))
            history.append(self.states[0].is_withdrawn)
        return history


TURNS = st.tuples(st.integers(0, 2), st.booleans(), st.sampled_from([False, False, False, True]), st.integers(0, 20))


@given(st.integers(2, 3), st.lists(TURNS, min_size=30, max_size=120))
def test_some_replica_always_advertises(size, turns):
    group = Group(size)
    for number, looks, is_up, seconds in turns:
        group.now += seconds
        if looks:
            group.look(number % size)
        group.probe(number % size, is_up)
        assert any(map(group.advertised, range(size)))


@given(st.integers(4, 200), st.integers(4, 200))
def test_a_backend_that_flaps_moves_a_service_at_most_three_times_in_an_hour(up_seconds, down_seconds):
    history = Group(2).run(3600, lambda number, now: number or now % (up_seconds + down_seconds) < up_seconds)
    assert "".join("01"[each] for each in history).count("01") <= 3


def test_a_service_that_is_held_back_returns_when_the_sibling_has_died_in_silence():
    group = Group(2)
    for _ in range(3):
        group.run(100, lambda number, _: True)
        assert group.run(20, lambda number, _: number)[-1]
    assert group.states[0].hold_seconds == 240
    assert group.run(48, lambda *_: True, alive=[0])[-1] is False
