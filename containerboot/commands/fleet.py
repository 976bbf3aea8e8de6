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
from containerboot.commands.output import (
    BAD,
    DOUBTFUL,
    GOOD,
    cannot_tell,
    print_json,
    print_row,
    print_rows,
    print_table,
    span,
)
from containerboot.commands.sites.chain import BROKEN, NO_FAULT_SEEN, WELL, Chain, walk
from containerboot.commands.sites.find import Role
from containerboot.commands.sites.view import View
from containerboot.kube.objects import Pod, Secret
from containerboot.kube.proxies import (
    POD_SELECTOR,
    SECRET_SELECTOR,
    Proxy,
    changes_for_the_worse,
    list_proxies,
)

POLL_SECONDS = 2
# A new Pod's trouble is published once it has lasted 10 s, at a pass that comes every 12 s.
SETTLED_SECONDS = 25
_HEADINGS = ("NAME", "SERVES", "DEVICE", "ID", "POD", "VERSION", "IMAGE")
_SITE_HEADINGS = ("NAME", "ROLE", "HOST", "GROUP", "FUNNEL", "VERDICT")


class Fleet(Struct):
    proxies: list[Proxy]
    changes: list[str] = []  # With --since.


def run(
    *,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    everywhere: bool,
    sites: bool,
    since: str | None,
    wait_seconds: float,
    as_json: bool,
) -> int:
    def look() -> Fleet:
        pods = cluster.list(Pod, namespace, POD_SELECTOR)
        proxies = list_proxies(pods, cluster.list(Secret, namespace, SECRET_SELECTOR))
        # An empty print would later compare well with anything.
        if not proxies and not (before and (everywhere or any(each.namespace == namespace for each in before))):
            raise _no_proxy(cluster, namespace)
        return Fleet(proxies, list(changes_for_the_worse(before or (), proxies)))

    if sites and (since or wait_seconds):
        raise click.UsageError("--since and --wait are for proxies. Leave them out with --sites.")
    try:
        before = _read_print(since) if since else None
        cluster = Cluster(kubeconfig, context)
        namespace = None if everywhere else namespace or cluster.namespace
        if sites:
            return _list_sites(cluster, namespace, as_json=as_json)
        fleet = _await_settled(look, wait_seconds)
    except Fatal as error:
        return cannot_tell(error, {}, as_json=as_json)
    if as_json:
        print_json(fleet)
    else:
        _print(fleet.proxies, everywhere=everywhere)
        print_rows("Changed", fleet.changes, BAD)
        if before is not None and not fleet.changes:
            print_row("Unchanged", f"No proxy is gone, renamed, replaced or worse than in {since}.", GOOD)
    return 1 if fleet.changes else 0


def _no_proxy(cluster: Cluster, namespace: str | None) -> Fatal:
    where = f"namespace {namespace}. Give --namespace the operator's, usually tailscale"
    return Fatal(f"{cluster.server} has no proxy of the operator's in {where if namespace else 'any namespace'}.")


def _list_sites(cluster: Cluster, namespace: str | None, *, as_json: bool) -> int:
    view = View(cluster, namespace, is_for_all=True)
    if not view.every(Pod, namespace):
        raise _no_proxy(cluster, namespace)
    everything, denials = view.sites(None)
    if denials:
        raise denials[0]
    chains = [walk(site, view) for site in everything if site.role is not Role.IGNORED]
    chains.sort(key=lambda each: (each.verdict != BROKEN, each.verdict == WELL, each.name))
    if as_json:
        print_json({"sites": chains})
    else:
        _print_sites(chains)
    return 0


def _print_sites(chains: Sequence[Chain]) -> None:
    def cells(site: Chain) -> tuple[str, ...]:
        verdict = f"{site.verdict}: {site.cause.link}" if site.cause and site.verdict != NO_FAULT_SEEN else site.verdict
        return site.name, site.role, site.host, site.group, "PUBLIC" if site.public else "", verdict

    print_table(_SITE_HEADINGS, [cells(site) for site in chains])
    broken = [f"{site.name}: {site.cause.detail}" for site in chains if site.cause and site.verdict == BROKEN]
    click.echo(f"\n{len(broken)} of {len(chains)} broken")
    print_rows("Broken", broken, BAD)
    lacking = {link.needs for site in chains for link in site.links if link.needs}
    print_rows("Not checked", [f"You may not {each}." for each in sorted(lacking)], DOUBTFUL)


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
    print_rows("Last words", [f"{name(proxy)}: {proxy.last_words}" for proxy in ordered if proxy.last_words], BAD)
    print_rows("Troubles", [f"{name(proxy)}: {each}" for proxy in ordered for each in proxy.troubles], BAD)
    print_rows("Notices", [f"{name(proxy)}: {each}" for proxy in ordered for each in proxy.notices], DOUBTFUL)
    ages = {name(proxy): span(time.time() - proxy.news_from) for proxy in ordered if proxy.news_from}
    old = [
        f"{each}: its news is {age} old, since it has changed too often to write again." for each, age in ages.items()
    ]
    print_rows("Old news", old, DOUBTFUL)
