"""What can happen to a running node. Each is a context manager, and lasts as long as its block."""

import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from tests.lab import hardships
from tests.lab.tailnet import AUTH_KEY
from tests.support.waiting import eventually

TICK_SECONDS = 13  # Every audit runs at least once in this time.


class Disturbance(NamedTuple):
    name: str
    during: Callable
    restarts: int = 0  # How many starts of tailscaled it may cost.
    seconds: float = 0  # How long it lasts.
    needs: str = ""  # "secret", "disk", "config" or "flags": a place for the state, or for the prefs.
    stops_all: bool = False  # Nothing else can be done to the node meanwhile.
    needs_control: bool = False


DISTURBANCES = []


def disturbance(**traits):
    def add(function):
        DISTURBANCES.append(Disturbance(function.__name__, contextmanager(function), **traits))

    return add


@disturbance(restarts=1)
def crash(case):
    case.container.daemon.kill()
    yield


@disturbance(needs_control=True)
def key_expiry(case):
    before = case.node_key()
    case.lab.control.edit(case.feature.device, Expired=True)
    if case.feature.has_config:  # tailscaled uses the file's key only at its start.
        assert case.container.wait() == 1
        case.start()
        case.restarts_allowed += 1
    eventually(lambda: case.node_key() != before)
    yield


def _up_by_hand(case, *more):
    pod = case.feature.pod
    flags = [f"--auth-key={AUTH_KEY}", pod.login_server, f"--hostname={pod.name}", "--accept-dns=false"]
    own = [
        flag.replace("=gate", f"={case.feature.gate.device.ipv4}") if "=gate" in flag else flag
        for flag in case.feature.flags
    ]
    case.container.exec("tailscale", "up", "--reset", "--timeout=20s", *flags, *own, *more)


@disturbance(needs="flags", needs_control=True)
def login_by_hand(case):
    _up_by_hand(case, "--force-reauth")
    yield


@disturbance(needs="flags", needs_control=True)
def logout_by_hand(case):
    """The person who logs out ends the device, and the lab's control server then makes another."""
    case.container.exec("tailscale", "logout")
    case.lab.control.approve_routes(case.feature.device)
    _up_by_hand(case)
    case.feature.approve(max(case.devices(), key=lambda device: device.number))
    case.ids.add(case.feature.device.id)
    yield


@disturbance(needs="config")
def config_reload(case):
    case.feature.configure(PostureChecking=True)
    time.sleep(1)
    yield


@disturbance(needs="secret", seconds=4)
def api_outage(case):
    with case.feature.pod.api_outage():
        yield


@disturbance(seconds=4)
def control_outage(case):
    with case.lab.world.outage(case.lab.control.port, source=case.feature.pod):
        yield


@disturbance(needs="disk", seconds=4)
def full_disk(case):
    with case.feature.disk.full():
        yield


@disturbance(seconds=TICK_SECONDS, stops_all=True)
def pause(case):
    with hardships.paused(case.container):
        yield


@disturbance(restarts=1, seconds=TICK_SECONDS, stops_all=True)  # Go ends a program that gets no thread.
def no_pids(case):
    with hardships.without_pids(case.container):
        yield


@disturbance(seconds=TICK_SECONDS, stops_all=True)
def no_descriptors(case):
    with hardships.without_descriptors(case.container):
        yield


@disturbance()
def firewall_flush(case):
    case.feature.pod.sh(hardships.FLUSH_FIREWALL)
    # Without its chains, tailscaled cannot forward, nor give the tunnel its addresses again after a login.
    case.restarts_allowed += case.feature.forwards or case.logs_in_again
    case.settles_by = time.monotonic() + TICK_SECONDS + 2
    yield


@disturbance(restarts=1)
def route_flush(case):
    case.feature.pod.sh(hardships.FLUSH_ROUTES)
    yield


@disturbance(restarts=1, seconds=TICK_SECONDS + 2, needs_control=True)  # It takes rules and routes with it.
def neighbour(case):
    with hardships.neighbour(case.feature.pod, must_log_in=case.feature.lets_apps_reach_control):
        yield


@disturbance(restarts=1)
def removal(case):
    assert case.container.stop() == 0
    case.feature.remove()
    case.start()
    yield
