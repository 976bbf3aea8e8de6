"""Which flags of the CLI a node's prefs, or its config file, stand for. The record of a start names flags alone."""

from collections.abc import Iterable, Mapping
from typing import Any

from containerboot.base.addresses import EXIT_ROUTES

SOME_VALUE = "?"  # In a record, for a flag that is known to be set and no more.
# At its default, each of these prefs is empty or false.
_PREFS = {
    "accept-routes": "RouteAll",
    "advertise-tags": "AdvertiseTags",
    "exit-node-allow-lan-access": "ExitNodeAllowLANAccess",
    "hostname": "Hostname",
    "nickname": "ProfileName",
    "operator": "OperatorUser",
    "relay-server-static-endpoints": "RelayServerStaticEndpoints",
    "remote-config": "RemoteConfig",
    "report-posture": "PostureChecking",
    "shields-up": "ShieldsUp",
    "snat-subnet-routes": "NoSNAT",
    "ssh": "RunSSH",
    "webclient": "RunWebClient",
}
# The fields whose pref tailscaled leaves as it is when they go from the file, each with the value that undoes it.
_CONFIG_FIELDS: Mapping[str, tuple[str, object]] = {
    "accept-dns": ("AcceptDNS", False),
    "accept-routes": ("AcceptRoutes", False),
    "advertise-connector": ("AppConnector", {"Advertise": False}),
    "advertise-exit-node": ("AdvertiseRoutes", []),
    "advertise-routes": ("AdvertiseRoutes", []),
    "auto-update": ("AutoUpdate", {"Check": True, "Apply": False}),
    "exit-node": ("ExitNode", ""),
    "exit-node-allow-lan-access": ("AllowLANWhileUsingExitNode", False),
    "hostname": ("Hostname", ""),
    "netfilter-mode": ("NetfilterMode", "on"),
    "operator": ("OperatorUser", ""),
    "remote-config": ("RemoteConfig", False),
    "report-posture": ("PostureChecking", False),
    "shields-up": ("ShieldsUp", False),
    "snat-subnet-routes": ("DisableSNAT", False),
    "ssh": ("RunSSHServer", False),
    "stateful-filtering": ("NoStatefulFiltering", True),
    "webclient": ("RunWebClient", False),
}


def flags_in_prefs(prefs: Mapping[str, Any]) -> frozenset[str]:
    """Return the flags whose pref is not at its default."""
    updates = prefs.get("AutoUpdate") or {}
    is_set = {flag: prefs.get(name) for flag, name in _PREFS.items()} | {
        "advertise-connector": (prefs.get("AppConnector") or {}).get("Advertise"),
        "auto-update": updates.get("Apply"),
        "exit-node": prefs.get("ExitNodeID") or prefs.get("ExitNodeIP") or prefs.get("AutoExitNode"),
        "netfilter-mode": prefs.get("NetfilterMode", 2) != 2,
        "relay-server-port": prefs.get("RelayServerPort") is not None,
        "stateful-filtering": prefs.get("NoStatefulFiltering") is False,
        "sync": prefs.get("Sync") is False,
        "update-check": updates.get("Check") is False,
    }
    return frozenset(flag for flag, value in is_set.items() if value) | _route_flags(prefs.get("AdvertiseRoutes") or ())


def flags_in_config(fields: Mapping[str, Any], routes: Iterable[str]) -> frozenset[str]:
    """Return the flags that a config file sets to something else than their default."""
    flags = {
        flag
        for flag, (name, default) in _CONFIG_FIELDS.items()
        if name != "AdvertiseRoutes" and fields.get(name) not in (None, default, str(default).lower())
    }
    if not (isinstance(connector := fields.get("AppConnector"), dict) and any(connector.values())):
        flags.discard("advertise-connector")
    return _route_flags(routes).union(flags)


def undoing_fields(flags: Iterable[str]) -> dict[str, object]:
    """Return the fields of a config file that put these flags back to their defaults."""
    return dict(_CONFIG_FIELDS[flag] for flag in sorted(flags) if flag in _CONFIG_FIELDS)


def _route_flags(routes: Iterable[str]) -> frozenset[str]:
    return frozenset("advertise-exit-node" if route in EXIT_ROUTES else "advertise-routes" for route in routes)
