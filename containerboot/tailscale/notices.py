"""Notices on what this node asks of the tailnet and does not get. Each function gives reasons by subject."""

import re
import time
from collections.abc import Set

from containerboot.base.addresses import EXIT_ROUTES
from containerboot.tailscale.saved_login import is_tailscales_server
from containerboot.tailscale.tailnet import Grants, Health, Node, Prefs

WARNING_SECONDS = 14 * 24 * 3600


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(at))


def _where(prefs: Prefs) -> str:
    return "in the admin console" if is_tailscales_server(prefs.control_url) else "on the control server"


def expiring_key(prefs: Prefs, grants: Grants, now: float) -> dict[str, str]:
    if grants.key_expires is None or grants.key_expires - now > WARNING_SECONDS:
        return {}
    fix = f"Disable key expiry for this device {_where(prefs)}, or log in again before then."
    return {"": f"The node key expires on {moment(grants.key_expires)}, and traffic stops then. {fix}"}


def unconfirmed_routes(prefs: Prefs, grants: Grants) -> list[str]:
    return [each for each in prefs.advertise_routes or () if each not in grants.routes and each not in EXIT_ROUTES]


def _if_unapproved(prefs: Prefs) -> str:
    fix = f"If it is not approved {_where(prefs)}, approve it, or add it to autoApprovers."
    if is_tailscales_server(prefs.control_url):
        return fix
    return f"{fix} Headscale tells a router of an approval only at its next start."


def route_approvals(prefs: Prefs, grants: Grants, of_other_routers: Set[str]) -> dict[str, str]:
    """A node's map lacks a route that is not approved, but may also lack one for which the node is a standby."""
    return {
        route: f"The route {route} is advertised, and the control server has not confirmed it for this node."
        f" {_if_unapproved(prefs)} On a standby router, this is as it should be."
        for route in unconfirmed_routes(prefs, grants)
        if route not in of_other_routers
    }


def exit_node_approval(prefs: Prefs, grants: Grants) -> dict[str, str]:
    if EXIT_ROUTES[0] not in (prefs.advertise_routes or ()) or EXIT_ROUTES[0] in grants.routes:
        return {}
    what = "This node is advertised as an exit node, and the control server has not confirmed that."
    return {"": f"{what} {_if_unapproved(prefs)}"}


def unapproved_services(prefs: Prefs, grants: Grants) -> dict[str, str]:
    fix = f"Check {_where(prefs)} that it exists, and approve this host or add it to autoApprovers."
    return {
        name: f"The Service {name} is advertised but this node is not approved for it, so it gets no traffic. {fix}"
        for name in sorted(prefs.advertised - grants.services)
    }


def ignored_tags(prefs: Prefs, grants: Grants) -> dict[str, str]:
    if not (lacking := sorted(set(prefs.advertise_tags or ()) - grants.tags)):
        return {}
    fix = f"Set the device's tags {_where(prefs)}, or log in with a key that has them."
    return {"": f"--advertise-tags asks for {', '.join(lacking)}, which the control server has not given. {fix}"}


def other_name(prefs: Prefs, node: Node, machine_name: str) -> dict[str, str]:
    """Notice a name that is not the one asked for. Without TS_HOSTNAME, only a taken name counts, not a rename."""
    asked = _as_label(prefs.hostname or machine_name)
    label = node.fqdn.partition(".")[0]
    if label == asked or node.fqdn.lower().startswith(f"{prefs.hostname.lower()}."):
        return {}
    if re.fullmatch(rf"{re.escape(asked)}-[0-9]+", label):
        fix = f"Another device had that name: remove it {_where(prefs)}, then rename this one to {asked}."
    elif prefs.hostname:
        fix = f"Rename the device {_where(prefs)}, or ask for the name that it has."
    else:
        return {}
    return {"": f"The node is named {label}, and not {asked} as it asked. {fix}"}


def _as_label(hostname: str) -> str:
    name = re.sub(r"\.(local|localdomain|lan)$", "", hostname.lower())[:63]
    return re.sub(r"[^a-z0-9-]", "", re.sub(r"[ ._@]", "-", name)).strip("-")


def daemon_warnings(health: Health, daemon_log: str) -> dict[str, str]:
    fix = f"Read {daemon_log}, and test the network with `tailscale netcheck`."
    return {code: f"tailscaled warns: {text[:500].rstrip('. ')}. {fix}" for code, text in health.others.items()}
