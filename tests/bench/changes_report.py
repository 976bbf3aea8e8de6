"""The results of tests/bench/changes.py, as rows like those of load_report.py."""

from statistics import mean

ONE_PASS_SECONDS = 100  # The kubelet's longest period, and the time to obtain a certificate.
MOST_WRITES = 10
# The label, and the most that ours ÷ theirs may be.
TIMES = {
    "edited_ingress": ("A plain Ingress is edited; only the image changed", 0.1),
    "edited_connector": ("A Connector's routes are edited; only the image changed", 0.1),
    "new_ingress": ("A new HTTPS Ingress on a group; only the image changed", None),
    "component_ingress": ("The same, installed by the kustomize component", 0.05),
    "component_egress": ("A new egress Service on a group, likewise", 0.1),
}


def _cell(seconds):
    return f"{mean(seconds):.3g} s ({min(seconds):.3g} to {max(seconds):.3g})"


def rows(results):
    for key, (label, most) in TIMES.items():
        ours, go = results[key]["ours"], results[key]["go"]
        ratio = mean(ours) / mean(go)
        target = f"at most {most}" if most else f"each within one pass, {ONE_PASS_SECONDS} s"
        is_met = ratio <= most if most else max(ours) <= ONE_PASS_SECONDS
        yield label, _cell(ours), _cell(go), f"{ratio:.2g} of Go's; {target}", is_met
    ours, go = (", ".join(map(str, results["writes"][who])) for who in ("ours", "go"))
    label = "Writes of each replica's state Secret in a minute, with failover and 3 of 20 backends half dead"
    yield label, ours, go, f"At most {MOST_WRITES}", max(results["writes"]["ours"]) <= MOST_WRITES
