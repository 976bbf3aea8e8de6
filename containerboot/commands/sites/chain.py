"""Walking a site's chain, from the owner's object to what becomes of its visits."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from containerboot.base import log
from containerboot.commands import links
from containerboot.commands.cluster import Denied
from containerboot.commands.output import FAIL, WARN
from containerboot.commands.sites.backends import ENDPOINTS, SERVICE, endpoint_links, service_links, source_link
from containerboot.commands.sites.find import Role, Site
from containerboot.commands.sites.link import NOT_CHECKED, Link
from containerboot.commands.sites.proxy import PROXY, ProxyLinks
from containerboot.commands.sites.view import View

BROKEN = "broken"
DOUBTFUL = "doubtful"
NO_FAULT_SEEN = "no fault seen"  # Some links cannot be told, as under Tailscale's entrypoint.
WELL = "well"

Step = tuple[str, Callable[[], Iterable[Link]]]


class Chain(Struct):
    name: str  # `why` takes it.
    role: Role
    host: str
    group: str
    public: bool
    verdict: str  # One of those above, or NOT_CHECKED for lack of a permission.
    cause: Link | None  # The first link that has decided the verdict.
    links: list[Link]


def walk(site: Site, view: View) -> Chain:
    proxy = ProxyLinks(site, view)
    found = [source_link(site)]
    for name, judge in _steps(site, view, proxy) if site.role is not Role.IGNORED else ():
        try:
            if name in (SERVICE, ENDPOINTS, PROXY) or proxy.running:
                found += judge()
            else:
                found.append(Link(name, NOT_CHECKED, "", "No Pod of the proxy runs."))
        except Denied as denial:
            found.append(Link(name, NOT_CHECKED, "", f"You may not {denial.permission}.", denial.permission))
    found = [replace(each, object=log.clean(each.object), detail=log.clean(each.detail)) for each in found]
    verdict, cause = _verdict(found)
    host, group = log.clean(site.host), log.clean(site.group)
    return Chain(site.reference, site.role, host, group, proxy.is_public(), verdict, cause, found)


def _steps(site: Site, view: View, proxy: ProxyLinks) -> Iterator[Step]:
    """Yield the links in an order in which a cause comes before its effects."""
    of_service: list[Step] = [
        (SERVICE, partial(service_links, site, view)),
        (ENDPOINTS, partial(endpoint_links, site, view)),
    ]
    if site.role is Role.EGRESS:
        yield from ((PROXY, proxy.proxy), (links.CONFIG, proxy.config), (links.TARGET, proxy.target), *of_service)
    else:
        yield from (*of_service, (PROXY, proxy.proxy), (links.CONFIG, proxy.config))
    if site.role is Role.SITE:
        yield links.CERTIFICATE, proxy.certificate
    if site.tailscale_service:
        yield links.ADVERTISED, proxy.advertised
    if site.tailscale_service or proxy.is_public():
        yield links.APPROVED, proxy.approved
    yield links.VISITS, proxy.visits


def _verdict(found: list[Link]) -> tuple[str, Link | None]:
    for verdict, deciding in (
        (BROKEN, [each for each in found if each.result == FAIL]),
        (NOT_CHECKED, [each for each in found if each.needs]),
        (DOUBTFUL, [each for each in found if each.result == WARN]),
        (NO_FAULT_SEEN, [each for each in found if each.result == NOT_CHECKED]),
    ):
        if deciding:
            return verdict, deciding[0]
    return WELL, None
