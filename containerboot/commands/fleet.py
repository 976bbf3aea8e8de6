"""`containerbootctl fleet`. It runs on a workstation, so nothing that it imports may need Linux."""

import time
from collections.abc import Callable, Sequence

import click
import msgspec
from msgspec import Struct

from containerboot.base import log
from containerboot.base.documents import parse_document
from containerboot.base.errors import Fatal, Refused
from containerboot.base.files import read_file, why_absent
from containerboot.commands.cluster import Cluster
from containerboot.commands.output import BAD, DOUBTFUL, GOOD, print_json, print_row, print_rows, print_table
from containerboot.kube.proxies import (
    POD_SELECTOR,
    SECRET_SELECTOR,
    Pod,
    Proxy,
    Secret,
    changes_for_the_worse,
    list_proxies,
)

CANNOT_TELL = 3
POLL_SECONDS = 2
# A new Pod's trouble is published once it has lasted 10 s, at a pass that comes every 12 s.
SETTLED_SECONDS = 25
_HEADINGS = ("NAME", "SERVES", "DEVICE", "ID", "POD", "VERSION", "IMAGE")


class Fleet(Struct):
    proxies: list[Proxy]
    changes: list[str] = []  # With --since.


def run(
    *,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    everywhere: bool,
    since: str | None,
    wait_seconds: float,
    as_json: bool,
) -> int:
    def look() -> Fleet:
        pods = cluster.list("pods", namespace, POD_SELECTOR, Pod)
        proxies = list_proxies(pods, cluster.list("secrets", namespace, SECRET_SELECTOR, Secret))
        # An empty print would later compare well with anything.
        if not proxies and not (before and (everywhere or any(each.namespace == namespace for each in before))):
            where = f"namespace {namespace}. Give --namespace the operator's, usually tailscale"
            raise Fatal(
                f"{cluster.server} has no proxy of the operator's in {where if namespace else 'any namespace'}."
            )
        return Fleet(proxies, list(changes_for_the_worse(before or (), proxies)))

    try:
        before = _read_print(since) if since else None
        cluster = Cluster(kubeconfig, context)
        namespace = None if everywhere else namespace or cluster.namespace
        fleet = _await_settled(look, wait_seconds)
    except Fatal as error:
        if as_json:
            print_json({"error": log.clean(str(error))})
        click.echo(log.clean(str(error)), err=True)
        return CANNOT_TELL
    if as_json:
        print_json(fleet)
    else:
        _print(fleet.proxies, everywhere=everywhere)
        print_rows("Changed", fleet.changes, BAD)
        if before is not None and not fleet.changes:
            print_row("Unchanged", f"No proxy is gone, renamed, replaced or worse than in {since}.", GOOD)
    return 1 if fleet.changes else 0


def _await_settled(look: Callable[[], Fleet], wait_seconds: float) -> Fleet:
    """Return the fleet once nothing is worse and no row has changed for a while, or when the time is up.

    A first look that is fine proves nothing, since the operator may not have begun the roll yet.
    """
    fleet = look()
    same_since = time.monotonic()
    said: set[str] = set()
    deadline = same_since + wait_seconds
    while time.monotonic() < deadline and (fleet.changes or time.monotonic() - same_since < SETTLED_SECONDS):
        for change in sorted(set(fleet.changes) - said):
            click.echo(f"Waiting: {log.clean(change)}", err=True)
            said.add(change)
        time.sleep(max(0, min(POLL_SECONDS, deadline - time.monotonic())))
        try:
            now = look()
        except Fatal:  # The way to the cluster may lead through a proxy that is rolling.
            if time.monotonic() >= deadline:
                raise
            same_since = time.monotonic()
            continue
        if now != fleet:
            fleet = now
            same_since = time.monotonic()
    return fleet


def _read_print(path: str) -> list[Proxy]:
    try:
        if (raw := read_file(path)) is None:
            raise Refused(why_absent(path))
        return msgspec.convert(parse_document(raw), Fleet).proxies
    except msgspec.ValidationError as error:
        why = f"it is not a print of the fleet ({error})"
    except Refused as error:
        why = str(error)
    raise Fatal(f"--since {path} cannot be used: {why}. Make one with `containerbootctl fleet --json`.")


def _print(proxies: Sequence[Proxy], *, everywhere: bool) -> None:
    def name(proxy: Proxy) -> str:
        return f"{proxy.namespace}/{proxy.name}" if everywhere else proxy.name

    def cells(proxy: Proxy) -> tuple[str, ...]:
        first = proxy.services[:2]
        more = len(proxy.services) - 2
        serves = proxy.serves + (f": {', '.join(first)}" if first else "") + (f" +{more}" if more > 0 else "")
        state = proxy.pod_state + (f" ({proxy.restarts} restarts)" if proxy.restarts else "")
        version = f"{proxy.version}+{proxy.commit[:7]}" if proxy.commit else proxy.version
        return name(proxy), serves, proxy.device_name, proxy.device_id, state, version, proxy.image

    ordered = sorted(proxies, key=lambda proxy: (proxy.well, not proxy.notices))
    print_table(_HEADINGS, [cells(proxy) for proxy in ordered])
    click.echo(f"\n{sum(proxy.well for proxy in proxies)} of {len(proxies)} well")
    print_rows("Troubles", [f"{name(proxy)}: {each}" for proxy in ordered for each in proxy.troubles], BAD)
    print_rows("Notices", [f"{name(proxy)}: {each}" for proxy in ordered for each in proxy.notices], DOUBTFUL)
