"""Replicas that run the real protocol on a clock of their own, among faults that a seed chooses."""

import heapq
from collections import defaultdict
from itertools import count

from containerboot.features.failover import feature, reach
from containerboot.features.failover.plan import Message, Replica, Sibling, View
from containerboot.serve.probe import CONNECT_SECONDS

GONE = Sibling(frozenset(), Message())
HALF_DEAD = "half"


class Pod:
    def __init__(self, group, name):
        self.name, self._group = name, group
        self.faults, self.unapproved = {}, set()  # The first has a probe's result by backend, unless that is a pass.
        self.is_online, self.is_stopping = True, False
        self.is_old = False  # It runs the other release, whose messages are empty to us, as ours are to it.
        self.paused_until, self.writes, self.secret = 0, [], GONE
        self.start()

    def start(self):
        self.replica, self.last_seen, self.is_stopping = Replica(lambda: str(next(self._group.numbers))), None, False
        self.secret = Sibling(frozenset(self._group.services), Message())
        self._group.at(self._group.now + self._group.random.random(), self._begin_round, self.replica)

    def can_host(self, service):
        return (
            self.replica and self.paused_until <= self._group.now and self.is_online and service not in self.unapproved
        )

    def siblings(self):
        others = (pod for pod in self._group.pods if pod is not self)
        return self.last_seen or {pod.name: pod.secret for pod in others}

    def _is_held_up(self, replica, step, *arguments):
        if replica is self.replica and self.paused_until > self._group.now:
            self._group.at(self.paused_until, step, replica, *arguments)
            return True
        return replica is not self.replica or self.is_old

    def _begin_round(self, replica):
        if self._is_held_up(replica, self._begin_round):
            return
        group = self._group
        offered = self.secret.advertised - self.unapproved if self.is_online and not self.is_stopping else frozenset()
        view = View(group.services, frozenset(), offered, self.siblings())
        results = {backend: self._probe(backend) for backend in replica.choose(view, group.now)}
        seconds = CONNECT_SECONDS if reach.SILENT in results.values() else 0.01
        group.at(group.now + seconds, self._end_round, replica, view, results)

    def _probe(self, backend):
        result = self.faults.get(backend, reach.PASSED)
        return self._group.random.choice((reach.PASSED, reach.REFUSED)) if result == HALF_DEAD else result

    def _end_round(self, replica, view, results):
        if self._is_held_up(replica, self._end_round, view, results):
            return
        group = self._group
        replica.advance(view, results, group.now)
        if replica.message != self.secret.message:
            self.writes.append(group.now)
        advertised = frozenset(group.services) - replica.withdrawn
        group.withdrawals += bool(self.secret.advertised - advertised)
        self.secret = Sibling(advertised, replica.message)
        rest = reach.ROUND_SECONDS if replica.is_idle else feature.BUSY_REST_SECONDS
        group.at(
            group.now + (feature.SHORTEST_REST_SECONDS if replica.is_hurried else rest), self._begin_round, replica
        )


class Group:
    """Unlike a real one, a replica here rests through its siblings' news, which can only make things slower."""

    def __init__(self, random, size, services):
        """`services` has the backends of each."""
        self.random, self.services, self.now, self.numbers, self.withdrawals = random, services, 0.0, count(), 0
        self._events, self._unhosted_since, self.longest_gap = [], defaultdict(lambda: None), 0
        self.pods = [Pod(self, f"ingress-{number}") for number in range(size)]

    def at(self, moment, step, *arguments):
        heapq.heappush(self._events, (moment, next(self.numbers), step, arguments))

    def run(self, seconds, until=lambda: False, *, judges=True):
        """Return the seconds that have passed."""
        began = self.now
        while self._events and self._events[0][0] <= began + seconds and not until():
            self.now, _, step, arguments = heapq.heappop(self._events)
            step(*arguments)
            for service in self.services if judges else ():
                self._judge(service)
        return self.now - began

    def _judge(self, service):
        """With failover off, every replica that can host a Service would."""
        since = self._unhosted_since[service]
        if since is not None:
            self.longest_gap = max(self.longest_gap, self.now - since)
        able = [pod for pod in self.pods if pod.can_host(service)]
        if not able or any(service in pod.secret.advertised for pod in able):
            self._unhosted_since[service] = None
        elif since is None:
            self._unhosted_since[service] = self.now

    def disturb(self, kinds):
        """Begin one of these faults in one replica, and set the time of its end."""
        random = self.random
        pod, end = random.choice(self.pods), self.now + random.choice((1, 5, 20, 60, 1000)) * random.uniform(0.5, 2)
        getattr(self, f"_{random.choice(kinds)}")(pod, end)

    def _loss(self, pod, end, results=(reach.REFUSED, reach.SILENT)):
        backend, result = self.random.choice(sorted(set().union(*self.services.values()))), self.random.choice(results)
        for each in self.pods if self.random.random() < 0.2 else [pod]:
            each.faults[backend] = result
            self.at(end, each.faults.pop, backend, None)

    def _flap(self, pod, end):
        self._loss(pod, end, [HALF_DEAD])

    def _kill(self, pod, end):
        pod.replica = None  # Its Secret stays as it was.
        self.at(end, pod.start)

    def _pause(self, pod, end):
        pod.paused_until = max(end, pod.paused_until)

    def _roll(self, pod, end):
        def replace():
            pod.replica, pod.secret, pod.is_old = None, GONE, self.random.random() < 0.3
            self.at(self.now + 3, pod.start)

        pod.is_stopping = True
        self.at(min(end, self.now + 20), replace)

    def _silent_watch(self, pod, end):
        pod.last_seen = pod.siblings()
        self.at(end, setattr, pod, "last_seen", None)

    def _offline(self, pod, end):
        pod.is_online = False
        self.at(end, setattr, pod, "is_online", True)

    def _unapproved(self, pod, end):
        service = self.random.choice(sorted(self.services))
        pod.unapproved.add(service)
        self.at(end, pod.unapproved.discard, service)
