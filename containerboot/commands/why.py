"""`containerbootctl why`. It runs on a workstation, so nothing that it imports may need Linux."""

import click

from containerboot.base import log
from containerboot.base.errors import Fatal, shown
from containerboot.commands.cluster import Cluster
from containerboot.commands.output import BAD, CANNOT_TELL, COLOURS, DOUBTFUL, GOOD, cannot_tell, print_json, print_row
from containerboot.commands.sites import chain
from containerboot.commands.sites.chain import Chain, walk
from containerboot.commands.sites.find import MOST_CANDIDATES, Role, Site, find, namespace_in, similar
from containerboot.commands.sites.link import NOT_CHECKED
from containerboot.commands.sites.view import View


class _Unclear(Fatal):
    def __init__(self, why: str, candidates: list[Site]) -> None:
        super().__init__(why)
        self.candidates = {site.reference: log.clean(site.host) for site in candidates[:MOST_CANDIDATES]}


def run(
    name: str,
    *,
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None,
    operator_namespace: str | None,
    as_json: bool,
) -> int:
    try:
        view = View(Cluster(kubeconfig, context), operator_namespace, is_for_all=False)
        found = walk(_the_site(name, namespace_in(name) or namespace, view), view)
    except Fatal as error:
        return cannot_tell(error, error.candidates if isinstance(error, _Unclear) else {}, as_json=as_json)
    if as_json:
        print_json(found)
    else:
        _print(found)
    return {chain.BROKEN: 1, NOT_CHECKED: CANNOT_TELL}.get(found.verdict, 0)


def _the_site(name: str, namespace: str | None, view: View) -> Site:
    everything, denials = view.sites(namespace)
    found = find(name, everything)
    # A Service that nothing exposes may be behind an Ingress that the user cannot list.
    if len(found) == 1 and not (denials and found[0].role is Role.IGNORED):
        return found[0]
    if found[1:]:
        raise _Unclear(f"{shown(name)} fits {len(found)} objects. Give one of these.", found)
    if denials:
        fix = "Ask for that" if namespace else "Give --namespace, or ask for that"
        why = f"{shown(name)} is not among what you may see: you have no permission to {denials[0].permission}. {fix}."
        raise _Unclear(why, similar(name, everything))
    candidates = similar(name, everything) or (similar(name, view.sites(None)[0]) if namespace else [])
    where = f" in namespace {namespace}" if namespace else ""
    fix = "Give one of these." if candidates else "The operator serves none there: check --context."
    raise _Unclear(f"No Ingress or Service{where} has the name {shown(name)}. {fix}", candidates)


def _print(found: Chain) -> None:
    print_row("Site", found.host + (", PUBLIC (Funnel)" if found.public else ""))
    for link in found.links:
        result = f"{NOT_CHECKED}:" if link.result == NOT_CHECKED else link.result
        print_row(link.link, f"{result:<5} {link.detail}", COLOURS.get(link.result))
    click.echo()
    unchecked = ", ".join(dict.fromkeys(link.link for link in found.links if link.result == NOT_CHECKED))
    if found.cause is None:
        print_row("Well", "No link is broken. An error that the backend itself answers with is not seen here.", GOOD)
    elif found.verdict == chain.BROKEN:
        print_row("Broken", found.cause.detail, BAD)
    elif found.verdict == chain.DOUBTFUL:
        print_row("Doubtful", found.cause.detail, DOUBTFUL)
    else:
        print_row("Not checked", f"{unchecked}. No other link is broken. {found.cause.detail}", DOUBTFUL)
