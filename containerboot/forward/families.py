"""Which families the kernel must forward, each with the setting that needs it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from containerboot.base.addresses import EXIT_ROUTES, family
from containerboot.settings.model import Settings

if TYPE_CHECKING:
    from containerboot.forward.ruleset import Ruleset


def target_needs(settings: Settings) -> dict[int, str]:
    """Return the families without whose forwarding a proxy to one target is of no use."""
    needs = {4: "TS_TAILNET_TARGET_FQDN"} if settings.target_fqdn else {}
    for name, address in (("TS_TAILNET_TARGET_IP", settings.target_ip), ("TS_DEST_IP", settings.dest_ip)):
        if address:
            needs[family(address)] = f"{name}={address}"
    return {} if settings.userspace else needs


def forwarding_needs(
    settings: Settings, more_routes: Iterable[str] = (), *, ipv6_uplink: bool = False
) -> dict[int, str]:
    """Return the families that are known to need forwarding before the launch. `more_routes` are a config file's."""
    exit_routes = EXIT_ROUTES if settings.login.flags.get("advertise-exit-node") == "true" else ()
    routes = (*exit_routes, *settings.login.routes, *more_routes)
    return {} if settings.userspace else _route_needs(routes, ipv6_uplink) | target_needs(settings)


def needs_in_force(
    settings: Settings, routes: Iterable[str], rules: "Ruleset | None", *, ipv6_uplink: bool
) -> dict[int, str]:
    """Return the families that need forwarding for the routes now advertised and the rules now in the kernel."""
    # Traffic for the tailnet comes only in a family that the Pod has.
    inbound = {4, *map(family, settings.pod_ips)}
    needs = {
        family(rule.to): rule
        for rule in reversed(rules.forwards if rules else ())
        if rule.to != rule.destination
        and (rule.destination != settings.cluster_traffic_ip if rule.destination else family(rule.to) in inbound)
    }
    by_rules = {each: f"the forward to {rule.to}" for each, rule in needs.items()}
    return _route_needs(routes, ipv6_uplink) | by_rules | target_needs(settings)


def _route_needs(routes: Iterable[str], ipv6_uplink: bool) -> dict[int, str]:
    """Return the families of these routes. An exit node advertises both, though its network may have only one."""
    return {
        family(route): "the exit node" if route in EXIT_ROUTES else f"the route {route}"
        for route in routes
        if route != EXIT_ROUTES[1] or ipv6_uplink
    }
