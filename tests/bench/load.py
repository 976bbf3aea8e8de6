"""The scenarios for a whole container under load: its memory, its CPU, and what must not run out."""

import json
import math
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import click

from tests.lab.cgroup import Cgroup
from tests.lab.distance import Distance
from tests.lab.load import FEW_PORTS, LOADS, LoadedProxy, Visitors
from tests.lab.tailnet import map_only_peer
from tests.support.waiting import eventually

LIMITS_MIB = {"ours": (128, 160, 192, 256), "go": (256, 384, 512, 768)}
TEN_TIMES = {"Clients": 5000, "Requests": 5000, "Down": 20_000}
PEERS = 10_000
IDLE_CONNECTIONS = 10_000
FAR_UPLOAD = {"Clients": 1, "Requests": 1, "Up": 100_000_000}
FAR_SECONDS = 0.06


class Rival(NamedTuple):
    setup: object
    mib: int | None = None
    cores: float | None = None
    env: tuple = ()


def _start(visitors, kind, rival, prepare=""):
    proxy, cgroup = (
        LoadedProxy(visitors, kind, **dict(rival.env)),
        visitors.lab.own(Cgroup(visitors.lab, mib=rival.mib, cores=rival.cores)),
    )
    proxy.pod.sh(prepare)
    container = rival.setup.start(proxy.pod, *cgroup.enter).await_started()
    proxy.await_traffic()
    return proxy, cgroup, container


def _add_peers(lab, proxy, container):
    peers = [map_only_peer(n, f"peer-{n}", [f"100.80.{n // 250}.{n % 250 + 1}"]) for n in range(PEERS)]
    lab.control.call("delta", {"To": proxy.pod.device.number, "Changed": peers})
    eventually(lambda: container.tailscale("status").count("\n") > PEERS, 120)


def _cpu_seconds(proxy, cgroup, container, load):
    """What the load costs, or None if the kernel kills something for memory meanwhile."""
    before = cgroup.cpu_seconds()
    if proxy.carries(load, cgroup):
        return cgroup.cpu_seconds() - before
    assert cgroup.kills, f"some requests of {load} failed:\n{container.log[-2000:]}"
    return None


def in_turns(lab, rivals, *, kind, turns, ten_times=False):
    """{name: {load: CPU seconds of each turn, "peak": [MiB], "kills": [turns]}}.

    They take turns, so drift hits each alike. A proxy that is killed gives its place to a new one.
    """
    visitors = Visitors(lab)
    running = {name: _start(visitors, kind, rival) for name, rival in rivals.items()}
    loads = LOADS | {"connections": TEN_TIMES} if ten_times else LOADS
    for proxy, _, container in running.values() if ten_times else ():
        _add_peers(lab, proxy, container)
    samples = {name: defaultdict(list) for name in rivals}
    for turn in range(turns):
        for load, wanted in loads.items():
            for name in sorted(running, reverse=bool(turn % 2)):
                while (seconds := _cpu_seconds(*running[name], wanted)) is None:
                    samples[name]["kills"].append(turn)
                    assert len(samples[name]["kills"]) <= turns, f"{name} cannot carry the {load}"
                    running[name][2].kill()
                    running[name] = _start(visitors, kind, rivals[name])
                samples[name][load].append(seconds)
    for name, (_, cgroup, _) in running.items():
        samples[name]["peak"].append(cgroup.peak_mib)
    return samples


def upload_from_afar(lab, setups, *, turns):
    """{who: seconds of each turn}. A sender that is far away has the most in flight, so small buffers harm it first."""
    visitors = Visitors(lab)
    rivals = {"go": Rival(setups["go"]), "ours": Rival(setups["ours"], 256)}
    running = {who: _start(visitors, "ingress", rival) for who, rival in rivals.items()}
    running["ours"][2].await_log("UDP sockets now buffer")
    for proxy, _, _ in running.values():
        lab.own(Distance(lab, visitors.client, proxy.pod, FAR_SECONDS))
    seconds = defaultdict(list)
    for turn in range(turns):
        for who in sorted(running, reverse=bool(turn % 2)):
            started = time.monotonic()
            assert running[who][0].carries(FAR_UPLOAD)
            seconds[who].append(time.monotonic() - started)
    return seconds


def carries_every_load(lab, setup, *, kind, mib):
    proxy, cgroup, _ = _start(Visitors(lab), kind, Rival(setup, mib))
    return all(proxy.carries(load, cgroup) for load in LOADS.values())


def answered_with_few_ports(lab, setup):
    proxy, _, _ = _start(Visitors(lab), "replica", Rival(setup), FEW_PORTS)
    return proxy.answered(LOADS["requests"] | {"Requests": 4000})


def reset_at_a_stop(lab, setup):
    proxy, _, container = _start(Visitors(lab), "forward", Rival(setup))
    with proxy.idle_connections(IDLE_CONNECTIONS) as count_reset:
        container.stop()
        return count_reset()


def measure(run, setups, rounds):
    ours, go = setups["ours"], setups["go"]

    def smallest_limit(who, kind):
        living = (mib for mib in LIMITS_MIB[who] if run(partial(carries_every_load, kind=kind, mib=mib), setups[who]))
        return next(living, math.inf)

    def turns(kind, count, rivals, **options):
        samples = run(partial(in_turns, kind=kind, turns=count, **options), rivals)
        click.echo(f"  load: {kind} {json.dumps(samples)}", err=True)  # A later failure then loses none of them.
        return samples

    serving = {"go": Rival(go), "none": Rival(ours), "limited": Rival(ours, 256)}
    half_a_core = {"go": Rival(ours, 256, 0.5, (("GOMAXPROCS", "2"),)), "limited": Rival(ours, 256, 0.5)}
    # One turn's CPU varies by a quarter, so a ratio takes many to settle.
    return {
        "smallest": {kind: {who: smallest_limit(who, kind) for who in setups} for kind in ("ingress", "replica")},
        "forward": turns("forward", 8 * rounds, serving | {"limited": Rival(ours, 128), "go limited": Rival(go, 128)}),
        "ingress": turns("ingress", 4 * rounds, serving),
        "replica": turns("replica", 4 * rounds, serving),
        "ten times": turns("replica", 2, {"go": Rival(go), "none": Rival(ours)}, ten_times=True),
        "half a core": turns("replica", 4, half_a_core),
        "afar": run(partial(upload_from_afar, turns=4 * rounds), setups),
        "ports": {who: run(answered_with_few_ports, setup) for who, setup in setups.items()},
        "resets": {who: run(reset_at_a_stop, setup) for who, setup in setups.items()},
    }
