"""`make bench`: both entrypoints, alternately, in one run. docs/contributing/performance.md has the method."""

import json
import os
import platform
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import click

from tests.bench import changes, data_path, limits, load, report, resolver, scenarios, why
from tests.bench.scenarios import Setup
from tests.bench.under_a_kubelet import under_a_kubelet
from tests.engines import registry
from tests.lab import image, parts
from tests.lab.cluster import Cluster
from tests.lab.lab import Lab
from tests.lab.world import World

COMPARED = {
    "ingress": scenarios.ingress,
    "egress": scenarios.egress,
    "peers": scenarios.peers,
    "peers-pod": partial(scenarios.peers, in_kubernetes=True),
    "sidecar": scenarios.sidecar,
    "pod": scenarios.operator_pod,
    "rested": scenarios.after_a_rest,
    "pod-peak": limits.pod_peak,
    "pod-peak-cached": partial(limits.pod_peak, is_cached=True),
    "pod-peak-unwatched": partial(limits.pod_peak, watches=False),
    "pod-peak-both": partial(limits.pod_peak, fails_over=True),
    "sidecar-peak": limits.sidecar_peak,
}
STACKS = {"main": (parts.NEW, "iptables"), "older": (parts.OLD, "iptables"), "nftables": (parts.NEW, "nftables")}
IDLE_START_SECONDS = 10
SECTIONS = (
    *STACKS,
    "asking",
    "data-path",
    "resolver",
    "load",
    "kubelet",
    "watch",
    "scale",
    "rolls",
    "status",
    "fleet",
    "why",
    "idle",
    "image",
)


def compare(run, stack, names, rounds):
    samples = {"ours": defaultdict(list), "go": defaultdict(list)}
    for name in names:
        for number in range(rounds):
            for who in ("ours", "go") if number % 2 else ("go", "ours"):
                click.echo(f"  {' '.join(stack)}: {name}, {who}, round {number + 1}", err=True)
                for measure, values in run(COMPARED[name], Setup(who == "ours", *stack)).items():
                    samples[who][measure] += values
    return {
        key: report.comparison(samples["ours"][key], samples["go"][key])
        for key in report.MEASURES
        if samples["ours"][key]
    }


def scale(run, rounds):
    def row(scenario, size, time_key, memory_key):
        click.echo(f"  scale: {scenario.__name__}, {size}", err=True)
        results = [run(partial(scenario, count=size, probe=True), Setup(True, *STACKS["main"])) for _ in range(rounds)]
        return {
            "size": size,
            "seconds": median(result[time_key][0] for result in results),
            "memory_mib": median(result[memory_key][0] for result in results),
            "slowest_healthz_seconds": max(max(result["healthz"]) for result in results),
        }

    return {
        "services": [row(scenarios.ingress, size, "ingress", "memory") for size in (100, 1000, 4000)],
        "peers": [row(scenarios.peers, size, "peers_cpu", "peers_memory") for size in (200, 2000, 10_000)],
    }


def traffic(run, rounds):
    click.echo("  data path", err=True)
    setups = {who: Setup(who == "ours", *STACKS["main"]) for who in ("ours", "go")}
    speeds, rows = run(data_path.throughput, setups), defaultdict(dict)
    for who, setup in setups.items():
        for mtu in (1500, 1280):
            rows[f"mtu_{mtu}"][who] = report.summary(speeds[who, mtu])
        for scenario in (data_path.failover, data_path.reset):  # Go only makes them wait, so it gets one round.
            click.echo(f"  data path: {scenario.__name__}, {who}", err=True)
            rows[scenario.__name__][who] = report.summary(
                [run(scenario, setup) for _ in range(rounds if setup.ours else 1)]
            )
    for services, replicas, times in ((200, 2, rounds), (2000, 10, 1)):
        click.echo(f"  data path: {services} Services", err=True)
        scenario = partial(data_path.withdrawal, services=services, replicas=replicas)
        seconds = [run(scenario, setups["ours"]) for _ in range(times)]
        rows[f"withdraw_{services}"] = {"ours": report.summary(seconds), "go": None}
    return rows


def lookups(run, rounds):
    click.echo("  resolver", err=True)
    setups = {who: Setup(who == "ours", *STACKS["main"]) for who in ("ours", "go")}
    rows = {
        key: {who: report.summary(each) for who, each in row.items()}
        for key, row in run(resolver.lookups, setups).items()
    }
    for reason in ("exit node", "accept DNS"):
        rows[reason] = {
            who: report.summary(
                [
                    run(partial(resolver.peak, reason=reason, has_resolver=who == "with"), setups["ours"])
                    for _ in range(rounds)
                ]
            )
            for who in ("with", "without")
        }
    return rows


def rolls(replicas, rounds):
    click.echo(f"  rolls: {replicas} replicas", err=True)
    return {
        who: report.summary([scenarios.roll(Setup(who == "ours", *STACKS["main"]), replicas) for _ in range(rounds)])
        for who in ("ours", "go")
    }


@click.command()
@click.option(
    "--rounds", default=3, show_default=True, help="For the main table. The others get a third, at least one."
)
@click.option("--section", "sections", multiple=True, type=click.Choice(SECTIONS), default=SECTIONS)
@click.option("--scenario", "names", multiple=True, type=click.Choice(COMPARED), default=tuple(COMPARED))
@click.option("--output", type=Path, default="build/bench.json", show_default=True, help="The chart goes beside it.")
def main(rounds, sections, names, output):
    """Measure ours beside Tailscale's entrypoint. Exit 1 if a ceiling is not met."""
    parts.prepare()
    if set(sections) - {"kubelet", "watch", "image"}:
        scenarios.image_files()
    results = {"machine": f"{os.cpu_count()} cores, {platform.machine()}"}
    with closing(World()) as world, closing(Cluster(world)) as cluster, ThreadPoolExecutor() as pool:

        def run(scenario, setup):
            with closing(Lab(world, lambda: cluster)) as lab:
                return scenario(lab, setup)

        # Idle replicas use next to nothing, so they wait out their ten minutes beside the other scenarios.
        waiting = [(each, True) for each in (scenarios.idle, scenarios.idle_polling, scenarios.idle_with_failover)]
        waiting += [(each, False) for each in (scenarios.idle, scenarios.idle_polling)]
        idle = [pool.submit(run, each, Setup(ours, *STACKS["main"])) for each, ours in waiting if "idle" in sections]
        time.sleep(IDLE_START_SECONDS if idle else 0)
        for section, stack in STACKS.items():
            if section in sections:
                results[section] = compare(run, stack, names, rounds if section == "main" else max(1, rounds // 3))
        if "asking" in sections:
            asked = [run(limits.asking, Setup(True, *STACKS["main"])) for _ in range(rounds)]
            results["asking"] = {key: report.summary([each[key] for each in asked]) for key in report.ASKING}
        if "data-path" in sections:
            results["data-path"] = traffic(run, rounds)
        if "resolver" in sections:
            results["resolver"] = lookups(run, rounds)
        if "load" in sections:
            click.echo("  load", err=True)
            results["load"] = load.measure(
                run, {who: Setup(who == "ours", *STACKS["main"]) for who in ("ours", "go")}, rounds
            )
        if "scale" in sections:
            results["scale"] = scale(run, max(1, rounds // 3))
            results["churn"] = run(scenarios.churn, Setup(True, *STACKS["main"]))
        if "rolls" in sections:
            results["rolls"] = {replicas: rolls(replicas, max(1, rounds // 3)) for replicas in (1, 2)}
        if "status" in sections:
            results["status"] = scenarios.status_write(Setup(True, *STACKS["main"]))
        if "fleet" in sections:
            results["fleet"] = report.summary(run(scenarios.fleet_of_500, Setup(True, *STACKS["main"])))
        if "why" in sections:
            results["why"] = why.measure(run, Setup(True, *STACKS["main"]))
        if idle:
            plain, polled, both, go, go_plain = (each.result() for each in idle)
            pairs = {"idle": (plain, go), "polled_idle": (polled, go_plain), "both_idle": (both, go)}
            results.setdefault("main", {}).update({key: report.comparison(*pair) for key, pair in pairs.items()})
    if {"kubelet", "watch"} & set(sections):
        registry.fill()
    if "kubelet" in sections:
        results["kubelet"] = {key: report.comparison(**each) for key, each in under_a_kubelet(rounds).items()}
    if "watch" in sections:
        results["watch"] = changes.measure()
    if "image" in sections:
        results["image_mb"] = image.size_bytes(image.build()) / 1e6
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(results, indent=2) + "\n")
    if "main" in results:
        output.with_suffix(".svg").write_text(report.chart(results["main"]))
    click.echo(report.tables(results, STACKS))
    misses = list(report.misses(results))
    click.echo("\n".join(f"NOT MET: {miss}" for miss in misses) or "Every ceiling that was measured is met.")
    sys.exit(bool(misses))


main()
