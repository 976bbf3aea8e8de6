"""Notices on what this node asks of the tailnet and does not get. Each function gives reasons by subject."""

import re
import time

from containerboot.base.addresses import EXIT_ROUTES
from containerboot.tailscale.tailnet import Grants, Health, Node, Prefs

WARNING_SECONDS = 14 * 24 * 3600


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(at))


def expiring_key(grants: Grants, now: float) -> dict[str, str]:
    if grants.key_expires is None or grants.key_expires - now > WARNING_SECONDS:
        return {}
    fix = "Disable key expiry for this device in the admin console, or log in again before then."
    return {"": f"The node key expires on {moment(grants.key_expires)}, and traffic stops then. {fix}"}


def unapproved_routes(prefs: Prefs, grants: Grants) -> dict[str, str]:
    fix = "Approve it in this device's route settings in the admin console, or add it to autoApprovers."
    return {
        route: f"The route {route} is advertised but not approved, so no peer uses it. {fix}"
        for route in prefs.advertise_routes or ()
        if route not in grants.routes and route not in EXIT_ROUTES
    }


def unapproved_exit_node(prefs: Prefs, grants: Grants) -> dict[str, str]:
    if EXIT_ROUTES[0] not in (prefs.advertise_routes or ()) or EXIT_ROUTES[0] in grants.routes:
        return {}
    fix = "Approve that in this device's route settings in the admin console, or add it to autoApprovers."
    return {"": f"This node is advertised as an exit node but not approved, so no peer can use it. {fix}"}


def unapproved_services(prefs: Prefs, grants: Grants) -> dict[str, str]:
    fix = "Check on the admin console's Services page that it exists, and approve this host or add it to autoApprovers."
    return {
        name: f"The Service {name} is advertised but this node is not approved for it, so it gets no traffic. {fix}"
        for name in sorted(prefs.advertised - grants.services)
    }


def other_name(prefs: Prefs, node: Node, machine_name: str) -> dict[str, str]:
    """Notice a name that is not the one asked for. Without TS_HOSTNAME, only a taken name counts, not a rename."""
    asked = _as_label(prefs.hostname or machine_name)
    label = node.fqdn.partition(".")[0]
    if label == asked or node.fqdn.lower().startswith(f"{prefs.hostname.lower()}."):
        return {}
    if re.fullmatch(rf"{re.escape(asked)}-[0-9]+", label):
        fix = f"Another device had that name: remove it in the admin console, then rename this one to {asked}."
    elif prefs.hostname:
        fix = "Rename the device in the admin console, or ask for the name that it has."
    else:
        return {}
    return {"": f"The node is named {label}, and not {asked} as it asked. {fix}"}


def _as_label(hostname: str) -> str:
    name = re.sub(r"\.(local|localdomain|lan)$", "", hostname.lower())[:63]
    return re.sub(r"[^a-z0-9-]", "", re.sub(r"[ ._@]", "-", name)).strip("-")


def daemon_warnings(health: Health, daemon_log: str) -> dict[str, str]:
    fix = f"Read {daemon_log}, and test the network with `tailscale netcheck`."
    return {code: f"tailscaled warns: {text[:500].rstrip('. ')}. {fix}" for code, text in health.others.items()}
