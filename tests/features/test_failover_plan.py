"""The protocol of failover, in a seeded simulation. Its seconds are the simulation's own."""

from random import Random

import pytest

from containerboot.features.failover.plan import LEASE_SECONDS
from containerboot.features.failover.reach import REFUSED, SILENT
from tests.features.failover_simulation import HALF_DEAD, Group

SERVICES = {"svc:db": {"db"}, "svc:wiki": {"pages", "pictures"}}
OF_BACKENDS = ("loss", "loss", "loss", "flap")
ALL_FAULTS = (*OF_BACKENDS, "silent_watch", "kill", "pause", "roll", "offline", "unapproved")


def many(count):
    return {f"svc:{number}": {f"backend-{number}"} for number in range(count)}


def history(seed, kinds):
    random = Random(seed)
    group = Group(random, random.choice((2, 2, 3)), SERVICES)
    group.at(0, group.disturb, OF_BACKENDS)
    for _ in range(random.randrange(2, 12)):
        group.at(random.uniform(0, 150), group.disturb, kinds)
    group.run(150 + 1.5 * LEASE_SECONDS)
    return group


def most_writes_in_a_minute(pod):
    return max((sum(start <= at < start + 60 for at in pod.writes) for start in pod.writes), default=0)


@pytest.mark.parametrize("histories", [150, pytest.param(10_000, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])])
def test_no_service_lacks_a_host_for_longer_than_a_lease(histories):
    with_a_gap = 0
    for seed in range(histories):
        gap = history(seed, ALL_FAULTS).longest_gap
        assert gap <= LEASE_SECONDS, seed
        with_a_gap += gap > LEASE_SECONDS / 2
    assert with_a_gap > histories / 100  # Or the faults would be too mild to show anything.


def test_while_all_replicas_are_well_some_replica_always_advertises_and_writes_keep_to_their_budget():
    groups = [history(seed, (*OF_BACKENDS, "silent_watch")) for seed in range(80)]
    assert max(group.longest_gap for group in groups) == 0
    assert max(most_writes_in_a_minute(pod) for group in groups for pod in group.pods) <= 10
    assert sum(group.withdrawals for group in groups) > 40


def test_backends_that_are_half_dead_for_all_move_nothing():
    for seed in range(5):
        group = Group(Random(seed), 3, many(20))
        group.run(60, judges=False)
        for pod in group.pods:
            pod.faults = {f"backend-{number}": HALF_DEAD for number in range(3)}
        group.run(600, judges=False)
        assert group.withdrawals == 0
        assert sum(len(pod.writes) for pod in group.pods) <= 4


def test_a_backend_that_is_down_for_all_costs_each_replica_one_write_however_long_that_lasts():
    group = Group(Random(0), 3, SERVICES)
    for pod in group.pods:
        pod.faults["db"] = REFUSED
        group.at(3000, pod.faults.clear)
    group.run(2990)
    assert [len(pod.writes) for pod in group.pods] == [1, 1, 1]
    group.run(100)
    assert group.withdrawals == 0 and all(pod.replica.is_idle for pod in group.pods)


def test_a_withdrawn_service_stays_so_while_its_lease_is_renewed_also_when_many_ask():
    group = Group(Random(0), 6, SERVICES)
    for pod in group.pods[1:]:
        pod.faults["db"] = SILENT
    group.run(1800)
    assert group.withdrawals == 5
    assert ["svc:db" in pod.secret.advertised for pod in group.pods] == [True, *[False] * 5]


@pytest.mark.parametrize("lack", ["offline", "unapproved", "its other backend"])
def test_nothing_is_left_to_a_sibling_that_could_not_serve_it(lack):
    group = Group(Random(0), 2, SERVICES)
    first, second = group.pods
    first.faults["pages"] = REFUSED
    second.is_online = lack != "offline"
    second.unapproved = {"svc:wiki"} if lack == "unapproved" else set()
    second.faults = {"pictures": REFUSED} if lack == "its other backend" else {}
    group.run(300)
    assert group.withdrawals == 0


@pytest.mark.parametrize(("up_seconds", "down_seconds"), [(4, 30), (14, 14), (30, 30), (100, 20), (200, 200)])
def test_a_backend_that_flaps_moves_a_service_at_most_three_times_in_an_hour(up_seconds, down_seconds):
    group = Group(Random(0), 2, SERVICES)
    faults = group.pods[0].faults
    for start in range(0, 3600, up_seconds + down_seconds):
        group.at(start, faults.update, {"db": REFUSED})
        group.at(start + down_seconds, faults.clear)
    group.run(3600)
    assert 1 <= group.withdrawals <= 3


@pytest.mark.parametrize(("services", "replicas", "seconds"), [(200, 2, 25), (2000, 10, 60)])
def test_many_services_that_lose_their_backends_in_silence_are_withdrawn_together(services, replicas, seconds):
    group = Group(Random(0), replicas, many(services))
    group.run(45, judges=False)
    first = group.pods[0]
    first.faults = {f"backend-{number}": SILENT for number in range(services)}
    group.run(seconds, lambda: not first.secret.advertised, judges=False)
    assert not first.secret.advertised
