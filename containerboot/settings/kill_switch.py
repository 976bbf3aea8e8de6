"""CONTAINERBOOT_KILL_SWITCH and CONTAINERBOOT_BYPASS. The feature is in features/kill_switch/."""

from typing import Any, NamedTuple

from containerboot.base.addresses import TAILNET_RANGES, host_prefix, maybe_address, parse_routes
from containerboot.settings.environment import KERNEL_MODE_FIX, Environment
from containerboot.settings.values import parse_boolean

SETTING = "CONTAINERBOOT_KILL_SWITCH"
ON_THE_HOST = (
    f"{SETTING} is on in what looks like the host's own network. It cuts off every program on the host, even after this"
    " container has gone. Give the container a network of its own. To open the host's again, start it once without"
    f" {SETTING}, and still with NET_ADMIN."
)


class KillSwitchSettings(NamedTuple):
    bypass: tuple[str, ...]  # As it was given.
    ranges: tuple[str, ...]  # The same without the tailnet's addresses, which never go outside the tunnel.

    def __str__(self) -> str:
        return f"on, bypassed for {', '.join(self.bypass)}" if self.bypass else "on"


def read_kill_switch(
    env: Environment, *, userspace: bool, exit_node: str, config_dir: str
) -> KillSwitchSettings | None:
    """Return None if the kill switch is off. `exit_node` is the flag's value: a config file is checked later."""
    # Not `env.boolean`, which forgives a mistyped value: that would leave the app unprotected.
    is_on = bool(env.parsed(SETTING, parse_boolean))
    bypass = env.parsed("CONTAINERBOOT_BYPASS", _parse_bypass) or ()
    if not is_on:
        if bypass and not env.problems:
            env.ignore("CONTAINERBOOT_BYPASS", f"has no effect without {SETTING}=true. Set that, or remove this")
        if userspace and exit_node:
            env.warnings.append(
                "--exit-node is not used by the app's traffic in userspace mode, but only by what is sent to"
                f" tailscaled's SOCKS5 or HTTP proxy. Set TS_USERSPACE=false, and {SETTING}=true so that nothing leaks."
            )
        return None
    if userspace:
        env.problems.append(f"{SETTING} needs kernel networking, or the app has no tunnel to use. {KERNEL_MODE_FIX}.")
    if not (exit_node or config_dir):
        env.problems.append(f"{SETTING} needs an exit node. Add --exit-node=NAME to TS_EXTRA_ARGS.")
    if env.text("TS_SOCKS5_SERVER") or env.text("TS_OUTBOUND_HTTP_PROXY_LISTEN"):
        env.warnings.append(
            f"{SETTING} does not cover tailscaled's SOCKS5 and HTTP proxies, whose traffic is its own. Have the app"
            " connect directly."
        )
    ranges = tuple(part for each in bypass for part in _outside_tailnet(each))
    if ranges != bypass:
        env.warnings.append(
            f"CONTAINERBOOT_BYPASS overlaps the tailnet's addresses ({', '.join(TAILNET_RANGES)}). Those stay in the"
            " tunnel. List only the ranges that the app needs."
        )
    return KillSwitchSettings(bypass, ranges)


def _outside_tailnet(prefix: str) -> list[str]:
    import ipaddress

    given: Any = ipaddress.ip_network(prefix)
    tailnet = ipaddress.ip_network(TAILNET_RANGES[given.version == 6])
    if not given.overlaps(tailnet):
        return [prefix]
    return [] if given.subnet_of(tailnet) else [*map(str, sorted(given.address_exclude(tailnet)))]


def _parse_bypass(text: str) -> tuple[str, ...]:
    items = text.replace(",", " ").split()
    ranges = parse_routes(",".join(host_prefix(one) if (one := maybe_address(item)) else item for item in items))
    if everything := next((each for each in ranges if each.endswith("/0")), None):
        raise ValueError(f"has {everything}, which would let everything pass. List only the ranges that the app needs")
    return ranges
