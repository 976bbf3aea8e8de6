"""The results of tests/bench/load.py, as rows: a label, our cell, Go's, the target in words, and whether it is met."""

from statistics import median

from tests.bench.load import FAR_SECONDS, IDLE_CONNECTIONS
from tests.lab.load import LOADS

KINDS = {"ingress": "a plain Ingress over HTTPS", "replica": "a replica over HTTP"}
SMALLEST_MIB, PEAK, TIME_FROM_AFAR = 192, 0.65, 1.1
CPU_AT_A_LIMIT, CPU_WITH_NO_LIMIT, CPU_OF_A_FORWARD = 1.3, 1.25, 1.1


def _cpu(label, samples, name, most):
    """Ours is a ratio for each load. Go's is its seconds for one turn."""
    ratios = [sum(samples[name][load]) / sum(samples["go"][load]) for load in LOADS]
    seconds = [sum(samples["go"][load]) / len(samples["go"][load]) for load in LOADS]
    cells = ", ".join(f"{each:.2f}" for each in ratios), ", ".join(f"{each:.2g}" for each in seconds) + " s"
    return label, *cells, f"At most {most}" if most else "", not most or max(ratios) <= most


def _peak(label, samples, most):
    (ours,), (go,) = samples["none"]["peak"], samples["go"]["peak"]
    target = f"{ours / go:.2f} of Go's" + (f"; at most {most}" if most else "")
    return label, f"{ours:,.0f} MiB", f"{go:,.0f} MiB", target, not most or ours / go <= most


def _afar(seconds):
    ours, go = median(seconds["ours"]), median(seconds["go"])
    label = f"An upload of 100 MB from {FAR_SECONDS * 1000:.0f} ms away at 256Mi, against Go with no limit"
    target = f"{ours / go:.2f} of Go's; at most {TIME_FROM_AFAR}"
    return label, f"{ours:.2f} s", f"{go:.2f} s", target, ours / go <= TIME_FROM_AFAR


def rows(results):
    for kind, name in KINDS.items():
        ours, go = (results["smallest"][kind][who] for who in ("ours", "go"))
        yield f"Smallest limit for {name}", f"{ours}Mi", f"{go}Mi", f"At most {SMALLEST_MIB}Mi", ours <= SMALLEST_MIB
        yield _cpu("Its CPU at 256Mi, against Go's with no limit", results[kind], "limited", CPU_AT_A_LIMIT)
        if kills := len(results[kind]["limited"].get("kills", ())):
            yield "Its kills for memory at 256Mi", str(kills), "", "None", False
        yield _peak("Its peak with no limit", results[kind], PEAK)
        yield _cpu("Its CPU with no limit", results[kind], "none", CPU_WITH_NO_LIMIT)
    yield _afar(results["afar"])
    yield _peak("A replica's peak with 10,000 peers and 5,000 connections", results["ten times"], None)
    yield _cpu("Its CPU", results["ten times"], "none", None)
    yield _cpu(
        "A replica's CPU at 500m, against ours with Go's own `GOMAXPROCS`", results["half a core"], "limited", None
    )
    yield _peak("An L3 forward's peak", results["forward"], None)
    yield _cpu("Its CPU with no limit", results["forward"], "none", CPU_OF_A_FORWARD)
    yield _cpu("Its CPU at 128Mi", results["forward"], "limited", CPU_OF_A_FORWARD)
    killed = (str(len(results["forward"][name].get("kills", ()))) for name in ("limited", "go limited"))
    yield f"Its kills for memory at 128Mi, in {len(results['forward']['go']['uploads'])} turns", *killed, "", True
    for key, label, count in (
        ("ports", "Requests answered of 4,000, with 1,000 local ports", 4000),
        ("resets", "Clients reset at a stop, of 10,000", IDLE_CONNECTIONS),
    ):
        yield label, f"{results[key]['ours']:,}", f"{results[key]['go']:,}", "All", results[key]["ours"] == count
