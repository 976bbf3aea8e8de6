"""What the CLI refuses from its flags alone, found before it runs. A lab test holds this against both versions."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from containerboot.base.addresses import EXIT_ROUTES, parse_endpoint, parse_routes
from containerboot.base.errors import shown
from containerboot.settings.values import parse_duration

_VIA_PREFIX = "fd7a:115c:a1e0:b1a:"


class Given(NamedTuple):
    """A flag's value, and the variable that it came from."""

    flag: str
    value: str
    variable: str

    @property
    def name(self) -> str:
        return f"--{self.flag} in TS_EXTRA_ARGS" if self.variable == "TS_EXTRA_ARGS" else self.variable

    def __str__(self) -> str:
        if self.variable == "TS_EXTRA_ARGS":
            return f"--{self.flag}={shown(self.value)} in TS_EXTRA_ARGS"
        return f"{self.variable}={shown(self.value)}"


def parse_advertised(text: str) -> str:
    routes = parse_routes(text)
    missing = [route for route in EXIT_ROUTES if route not in routes]
    if len(missing) == 1:
        raise ValueError(
            f"offers an exit node for one family only, which Tailscale does not allow. Add {missing[0]},"
            " or use --advertise-exit-node in TS_EXTRA_ARGS instead"
        )
    for route in routes:
        if route.startswith(_VIA_PREFIX):
            import ipaddress

            network = ipaddress.ip_network(route)
            if network.prefixlen < 96 or any(network.network_address.packed[8:10]):
                raise ValueError(f"has {route}, which is no 4via6 route. `tailscale debug via SITE CIDR` prints one")
    return ",".join(routes)


def _parse_tags(text: str) -> str:
    """Give each tag the `tag:` prefix, which v1.94 demands and later versions add by themselves."""
    tags = [tag if ":" in tag else f"tag:{tag}" for tag in text.replace(",", " ").split()]
    for tag in tags:
        if not re.fullmatch(r"tag:[A-Za-z][A-Za-z0-9-]*", tag):
            raise ValueError(f"has {shown(tag)}, which is no tag. Write tag:, a letter, then letters, digits and '-'")
    return ",".join(tags)


def _parse_netfilter_mode(text: str) -> str:
    if text.lower() not in ("on", "nodivert", "off"):
        raise ValueError("is not known. Write on, nodivert or off")
    return text.lower()


def _parse_relay_port(text: str) -> str:
    if text and not (re.fullmatch(r"[0-9]{1,5}", text) and int(text) <= 65535):
        raise ValueError("is not a port. Write a number up to 65535")
    return text


def _parse_relay_endpoints(text: str) -> str:
    try:
        return ",".join(str(parse_endpoint(item)) for item in text.replace(",", " ").split())
    except ValueError:
        raise ValueError("is not a list of addresses. Write it like 192.0.2.1:40000,[2001:db8::1]:40000") from None


# Values that no start can apply if they are wrong. Each parser gives the spelling that every CLI takes.
PARSERS: Mapping[str, Callable[[str], str]] = {
    "advertise-routes": parse_advertised,
    "advertise-tags": _parse_tags,
    "netfilter-mode": _parse_netfilter_mode,
    "relay-server-port": _parse_relay_port,
    "relay-server-static-endpoints": _parse_relay_endpoints,
}


def contradictions(given: Mapping[str, Given]) -> Iterator[str]:
    """Name the combinations of flags that tailscaled refuses, from `up` and `set` alike."""
    exit_node, switch, routes = map(given.get, ("exit-node", "advertise-exit-node", "advertise-routes"))
    offer = switch if switch and switch.value == "true" else None
    offer = offer or (routes if routes and EXIT_ROUTES[1] in routes.value else None)
    if offer and exit_node and exit_node.value and not exit_node.value.startswith("auto:"):
        yield f"{exit_node} uses an exit node while {offer.name} offers one, and a node cannot do both. Remove one."


def refused_by_up(given: Mapping[str, Given]) -> Iterator[str]:
    """Name the flags that stop a login, but not a start that has a saved one."""
    values = {flag: each.value for flag, each in given.items()}
    if (hostname := values.get("hostname")) and not _is_hostname(hostname):
        better = re.sub(r"[^a-z0-9]+", "-", hostname.lower())[:63].strip("-") or "my-app"
        unfilled = " Its variable was not filled in." if "$" in hostname else ""
        yield (
            f"{given['hostname']} is not a host name.{unfilled} Use up to 63 letters and digits,"
            f" with '-' between them, such as {better}."
        )
    if values.get("exit-node-allow-lan-access") == "true" and not values.get("exit-node"):
        yield f"{given['exit-node-allow-lan-access'].name} needs --exit-node. Add that, or remove this."
    if values.get("host-routes") == "false":
        yield f"{given['host-routes'].name} can no longer be turned off. Remove it."
    # Not shown, since a URL may hold a password.
    if values.get("login-server") and not values["login-server"].lower().startswith(("http://", "https://")):
        yield f"{given['login-server'].name} is not a URL. Begin it with https:// or http://."
    if "timeout" in values:
        try:
            parse_duration(values["timeout"].removeprefix("-"))
        except ValueError as error:
            yield f"{given['timeout']} {error}."


def _is_hostname(text: str) -> bool:
    name = text.removeprefix(".").removesuffix(".")
    return len(name) <= 253 and all(
        len(label) <= 63 and label.isascii() and label.replace("-", "").isalnum() and label == label.strip("-")
        for label in name.split(".")
    )
