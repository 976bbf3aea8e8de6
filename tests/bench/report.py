"""Benchmark results as Markdown tables, a chart, and a list of ceilings that were missed."""

import math
from itertools import pairwise
from statistics import median

from tests.bench import changes_report, load_report, why

# The label, the unit, and the most that ours ÷ theirs may be.
MEASURES = {
    "pod_peak": ("Peak memory of the entrypoint, operator Pod", "MiB", 1.9),
    "cgroup_peak": ("Peak of the whole container, by its cgroup", "MiB", 1.3),
    "cached_cgroup_peak": ("The same, if the node has the image's files in its cache already", "MiB", None),
    "unwatched_pod_peak": ("Peak of the entrypoint, with `CONTAINERBOOT_WATCH=false`", "MiB", None),
    "both_pod_peak": ("Peak of the entrypoint, with its ConfigMap's watch and failover", "MiB", 1.9),
    "both_cgroup_peak": ("Peak of the whole container, likewise", "MiB", 1.3),
    "sidecar_peak": ("Peak of the entrypoint, sidecar with its HEALTHCHECK", "MiB", 1.3),
    "ingress": ("1,000 ingress services, file to status", "s", 0.02),
    "egress": ("1,000 egress services, file to status", "s", 0.02),
    "change": ("One backend changed among 1,000", "s", 0.5),
    "peers_cpu": ("CPU for 10 target changes, 2,000 peers", "s", 0.4),
    "peers_memory": ("Memory with 2,000 peers", "MiB", 1.2),
    "sidecar_restart": ("Restart to healthy, userspace sidecar", "s", 1.2),
    "pod_restart": ("Restart to healthy, operator Pod", "s", 1.2),
    "sidecar_memory": ("Memory at rest, userspace sidecar", "MiB", 1.2),
    "pod_memory": ("Memory at rest, operator Pod", "MiB", None),
    "rested_kernel": ("First change after a rest, to the kernel", "s", None),
    "rested_secret": ("First change after a rest, to the Secret", "s", 1.5),
    "peers_cpu_pod": ("CPU for 10 target changes, 2,000 peers, operator Pod", "s", None),
    "peers_memory_pod": ("Memory with 2,000 peers, operator Pod", "MiB", None),
    "sidecar_stop": ("Time to stop, userspace sidecar", "s", None),
    "pod_stop": ("Time to stop, operator Pod", "s", 1.2),
    "idle": ("Idle ingress replica, 20 services", "% of a core", None),
    "polled_idle": ("Idle plain Ingress that may not watch its Secret", "% of a core", None),
    "both_idle": ("Idle ingress replica, with its ConfigMap's watch and failover", "% of a core", None),
    "new_service": ("A new Service on a ProxyGroup, to its first answer", "s", None),
    "slow_stop": ("A group of one at a CPU limit of 50m: its Pod is gone", "s", 1),
    "slow_gap": ("The same: its Service answers again", "s", 1),
}
# The label, the unit, and the most that it may be.
ASKING = {
    "healthcheck": ("The image's HEALTHCHECK, CPU", "ms", 20),
    "health": ("`containerbootctl health`, CPU", "ms", 20),
    "status": ("`containerbootctl status`, memory", "MiB", 12),
    "doctor": ("`containerbootctl doctor`, memory", "MiB", 20),
}
OWN_REPORTS = {
    "load": ("Under load", load_report.rows),
    "watch": ("A change", changes_report.rows),
    "why": ("Saying why", why.rows),
}
JUDGED_SECTIONS = ("main", "kubelet")
ALLOWANCES = {"both_pod_peak": 3, "both_cgroup_peak": 3}  # In MiB, on top of the ceiling.
IDLE_PERCENT = {"idle": 0.2, "polled_idle": 0.3, "both_idle": 0.3}
WATCH_MIB = 2
HEALTHZ_SECONDS, CHURN_HEALTHZ_SECONDS = 0.25, 1
GAP_SECONDS = {1: 4, 2: 0}  # By the number of replicas.
FLEET_SECONDS = 5
LOOKUP_MS, RESOLVER_MIB = 2, 4


def summary(samples):
    return {"median": median(samples), "least": min(samples), "most": max(samples), "samples": samples}


def comparison(ours, go):
    return {"ours": summary(ours), "go": summary(go), "ratio": median(ours) / median(go)}


def _cell(summary, unit):
    if summary is None:
        return "no failover"
    if math.isinf(summary["median"]):
        return "never"
    spread = f" ({summary['least']:.3g} to {summary['most']:.3g})" if len(summary["samples"]) > 1 else ""
    return f"{summary['median']:.3g} {unit}{spread}"


def _data_path(rows):
    """Each row's label, unit and figures, its target in words, and whether that is met."""
    usual, small = rows["mtu_1500"], rows["mtu_1280"]
    of_go, of_own = usual["ours"]["median"] / usual["go"]["median"], small["ours"]["median"] / usual["ours"]["median"]
    yield "Throughput at an MTU of 1500", "MB/s", usual, f"{of_go:.3g} of Go's; at least 0.95", of_go >= 0.95
    yield "Throughput at an MTU of 1280", "MB/s", small, f"{of_own:.3g} of ours at 1500; at least 0.25", of_own >= 0.25
    for key, label, most in (
        ("failover", "From a replica losing its backend to requests passing again", 15),
        ("withdraw_200", "From 200 Services losing their backends in silence to their withdrawal", 15),
        ("withdraw_2000", "The same for 2,000, among 10 replicas", 60),
        ("reset", "From a replica's exit to an open connection failing", 1),
    ):
        yield label, "s", rows[key], f"At most {most} s", rows[key]["ours"]["most"] <= most


def _resolver(rows):
    """As `_data_path`, but with the two cells in order."""
    for key, name in (("near", "a name of the container's network"), ("afar", "a name through the exit node")):
        ours, go = rows[key]["ours"], rows[key]["go"]
        added = ours["median"] - go["median"]
        yield f"A lookup of {name}", "ms", ours, go, f"{added:+.2f} ms; at most {LOOKUP_MS}", added <= LOOKUP_MS
        ours, go = rows[f"{key}_lost"]["ours"], rows[f"{key}_lost"]["go"]
        yield "Of 1,000 such lookups a second for 10 s", "lost", ours, go, "None", not ours["most"]
    for key, label in (
        ("exit node", "the kill switch and its resolver"),
        ("accept DNS", "the resolver for `TS_ACCEPT_DNS`"),
    ):
        ours, bare = rows[key]["with"], rows[key]["without"]
        added = ours["median"] - bare["median"]
        target = f"{added:+.1f} MiB; at most {RESOLVER_MIB}"
        yield (
            f"Peak of a sidecar's entrypoint with {label}, and ours without",
            "MiB",
            ours,
            bare,
            target,
            added <= RESOLVER_MIB,
        )


def tables(results, stacks):
    lines = [results["machine"]]
    titles = {section: f"tailscaled v{version}, {firewall}" for section, (version, firewall) in stacks.items()}
    for section, title in (titles | {"kubelet": "Under a real kubelet"}).items():
        if section in results:
            lines += ["", title, ""]
            lines += ["| Measure | Ours | Go | Ours ÷ Go | Ceiling |", "|---|---|---|---|---|"]
            for key, row in results[section].items():
                label, unit, ceiling = MEASURES[key]
                cells = (_cell(row["ours"], unit), _cell(row["go"], unit), f"{row['ratio']:.3g}")
                most = f"{ceiling}, and {ALLOWANCES[key]} MiB" if key in ALLOWANCES else ceiling
                lines.append(f"| {label} | {' | '.join(cells)} | {(section in JUDGED_SECTIONS and most) or ''} |")
    if "data-path" in results:
        lines += ["", "| Measure | Ours | Go | Target |", "|---|---|---|---|"]
        lines += [
            f"| {label} | {_cell(row['ours'], unit)} | {_cell(row['go'], unit)} | {target} |"
            for label, unit, row, target, _ in _data_path(results["data-path"])
        ]
    for section, (title, rows) in OWN_REPORTS.items():
        if section in results:
            lines += ["", f"| {title} | Ours | Go | Target |", "|---|---|---|---|"]
            lines += [f"| {' | '.join(cells)} |" for *cells, _ in rows(results[section])]
    if "resolver" in results:
        lines += ["", "| Measure | Ours | Go, or ours without | Target |", "|---|---|---|---|"]
        lines += [
            f"| {label} | {_cell(ours, unit)} | {_cell(other, unit)} | {target} |"
            for label, unit, ours, other, target, _ in _resolver(results["resolver"])
        ]
    if "asking" in results:
        lines += ["", "| Asking | Costs | Ceiling |", "|---|---|---|"]
        lines += [
            f"| {label} | {_cell(results['asking'][key], unit)} | {most} {unit} |"
            for key, (label, unit, most) in ASKING.items()
        ]
    if status := results.get("status"):
        work = f"{status['cpu_seconds']:.2g} s of CPU and {status['admin_api_calls']:.0f} calls to Tailscale's API"
        lines += ["", f"One write of our summary, with {status['ingresses']} Ingresses, costs the operator {work}"]
    if "scale" in results:
        lines += ["", "| Input | Time (services) or CPU (peers) | Memory | Slowest /healthz |", "|---|---|---|---|"]
        lines += [
            f"| {row['size']:,} {kind} | {row['seconds']:.3g} s | {row['memory_mib']:.3g} MiB"
            f" | {row['slowest_healthz_seconds'] * 1000:.0f} ms |"
            for kind, rows in results["scale"].items()
            for row in rows
        ]
    if churn := results.get("churn"):
        rate, slowest = churn["swaps_a_second"], churn["slowest_healthz_seconds"] * 1000
        lines += ["", f"4,000 services swapped {rate:.0f} times a second: the slowest /healthz took {slowest:.0f} ms"]
    if "rolls" in results:
        lines += ["", "| Replicas | None advertising, ours | Go | Ceiling |", "|---|---|---|---|"]
        lines += [
            f"| {replicas} | {_cell(row['ours'], 's')} | {_cell(row['go'], 's')} | {GAP_SECONDS[replicas]} s |"
            for replicas, row in results["rolls"].items()
        ]
    if "fleet" in results:
        lines += ["", f"fleet with 500 proxies: {_cell(results['fleet'], 's')}"]
    if "image_mb" in results:
        lines += ["", f"Image: {results['image_mb']:.0f} MB unpacked"]
    return "\n".join(lines) + "\n"


def _added_by_the_watch(rows):
    if {"pod_peak", "unwatched_pod_peak"} <= rows.keys():
        return rows["pod_peak"]["ours"]["median"] - rows["unwatched_pod_peak"]["ours"]["median"]
    return 0


def misses(results):
    for key, row in results.get("asking", {}).items():
        label, unit, most = ASKING[key]
        if row["median"] > most:
            yield f"{label}: {row['median']:.3g} {unit} is over {most}"
    for key, row in (each for section in JUDGED_SECTIONS for each in results.get(section, {}).items()):
        label, _, ceiling = MEASURES[key]
        if ceiling and row["ours"]["median"] > ceiling * row["go"]["median"] + ALLOWANCES.get(key, 0):
            yield f"{label}: {row['ratio']:.3g} is over {ceiling}"
        if key in IDLE_PERCENT and row["ours"]["median"] >= IDLE_PERCENT[key]:
            yield f"{label}: {row['ours']['median']:.3g} % is over {IDLE_PERCENT[key]} %"
    if "data-path" in results:
        yield from (
            f"{label}: {target}" for label, _, _, target, is_met in _data_path(results["data-path"]) if not is_met
        )
    for section, (_, rows) in OWN_REPORTS.items():
        if section in results:
            yield from (f"{label}: {ours}" for label, ours, *_, is_met in rows(results[section]) if not is_met)
    if "main" in results and (added := _added_by_the_watch(results["main"])) > WATCH_MIB:
        yield f"The watch adds {added:.1f} MiB to a Pod's peak"
    if "resolver" in results:
        yield from (f"{label}: {target}" for label, *_, target, is_met in _resolver(results["resolver"]) if not is_met)
    for replicas, row in results.get("rolls", {}).items():
        if row["ours"]["most"] > GAP_SECONDS[replicas]:
            yield f"A roll of {replicas} replicas left {row['ours']['most']:.3g} s with none advertising"
    if "fleet" in results and results["fleet"]["median"] >= FLEET_SECONDS:
        yield f"fleet took over {FLEET_SECONDS} s"
    if "churn" in results and results["churn"]["slowest_healthz_seconds"] > CHURN_HEALTHZ_SECONDS:
        yield f"/healthz took over {CHURN_HEALTHZ_SECONDS} s while a file was swapped"
    for kind, rows in results.get("scale", {}).items():
        for small, large in pairwise(rows):
            for figure in ("seconds", "memory_mib"):
                if large[figure] / small[figure] > large["size"] / small["size"]:
                    yield f"{figure} grows faster than {kind} from {small['size']} to {large['size']}"
        for row in rows:
            if row["slowest_healthz_seconds"] > HEALTHZ_SECONDS:
                yield f"/healthz took {row['slowest_healthz_seconds']:.3g} s with {row['size']} {kind}"


def chart(rows):
    """Ratios as bars on a log scale: left of the line, ours is ahead."""

    def x(ratio):
        return round(670 + 100 * math.log10(min(max(ratio, 0.001), 100)))

    height = 60 + 26 * len(rows)
    shapes = [
        f'<rect width="900" height="{height}" fill="white"/>',
        '<text x="10" y="20">Ours ÷ Go (less is better)</text>',
    ]
    for tick in (0.001, 0.01, 0.1, 1, 10, 100):
        shapes.append(f'<path d="M{x(tick)} 28V{height - 24}" stroke="{"#333" if tick == 1 else "#ddd"}"/>')
        shapes.append(f'<text x="{x(tick)}" y="{height - 8}" text-anchor="middle">{tick}</text>')
    for number, (key, row) in enumerate(rows.items()):
        y, ratio = 34 + 26 * number, row["ratio"]
        left, right = sorted((x(ratio), x(1)))
        colour, label_x, anchor = ("#2a7ab0", left - 5, "end") if ratio <= 1 else ("#d9822b", right + 5, "start")
        shapes.append(f'<text x="10" y="{y + 14}">{MEASURES[key][0]}</text>')
        shapes.append(f'<rect x="{left}" y="{y}" width="{right - left}" height="18" fill="{colour}"/>')
        shapes.append(f'<text x="{label_x}" y="{y + 14}" text-anchor="{anchor}">{ratio:.2g}</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, *shapes, "</svg>", ""])
