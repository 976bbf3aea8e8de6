"""CONTAINERBOOT_KILL_SWITCH and CONTAINERBOOT_BYPASS. The feature is in features/kill_switch/."""

from typing import NamedTuple

from containerboot.base.addresses import (
    TAILNET_RANGES,
    Address,
    host_prefix,
    maybe_address,
    parse_routes,
    without_ranges,
)
from containerboot.base.errors import shown
from containerboot.settings.environment import KERNEL_MODE_FIX, Environment
from containerboot.settings.values import parse_boolean, parse_dns_name

SETTING = "CONTAINERBOOT_KILL_SWITCH"
BYPASS = "CONTAINERBOOT_BYPASS"
ON_THE_HOST = (
    f"{SETTING} is on in what looks like the host's own network. It cuts off every program on the host, and stays if"
    " this container crashes. Give the container a network of its own. To open the host's again, stop the container,"
    f" or start it once without {SETTING}, and still with NET_ADMIN."
)


class Bypass(NamedTuple):
    given: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ()  # Without the tailnet's addresses, which never go outside the tunnel.
    suffixes: tuple[str, ...] = ()  # Of names that the container's DNS server may be asked for.

    @property
    def hosts(self) -> tuple[str, ...]:
        """The single addresses. A DNS server that is listed so may be asked directly."""
        return tuple(each for each in self.ranges if each == host_prefix(Address(each.partition("/")[0])))


class KillSwitchSettings(NamedTuple):
    bypass: Bypass
    is_asked_for: bool  # By the variable. Otherwise an exit node has turned it on, and it gives way to a person.

    def __str__(self) -> str:
        state = "on" if self.is_asked_for else "on while there is an exit node"
        return f"{state}, bypassed for {', '.join(self.bypass.given)}" if self.bypass.given else state


def read_bypass(env: Environment) -> Bypass:
    bypass = env.parsed(BYPASS, _parse_bypass) or Bypass()
    if (*bypass.ranges, *bypass.suffixes) != bypass.given:
        env.warnings.append(
            f"{BYPASS} overlaps the tailnet's addresses ({', '.join(TAILNET_RANGES)}). Those stay in the"
            " tunnel. List only the ranges that the app needs."
        )
    return bypass


def read_kill_switch(
    env: Environment, bypass: Bypass, *, userspace: bool, may_have_exit_node: bool
) -> KillSwitchSettings | None:
    """Return None if the kill switch is off. Whether a config file has an exit node is known only later."""
    # Not `env.boolean`, which forgives a mistyped value: that would leave the app unprotected.
    wish = env.parsed(SETTING, parse_boolean)
    if wish:
        if userspace:
            env.problems.append(
                f"{SETTING} needs kernel networking, or the app has no tunnel to use. {KERNEL_MODE_FIX}."
            )
        if not may_have_exit_node:
            env.problems.append(f"{SETTING} needs an exit node. Add --exit-node=NAME to TS_EXTRA_ARGS.")
        return KillSwitchSettings(bypass, is_asked_for=True)
    if wish is None and may_have_exit_node and not userspace:
        return KillSwitchSettings(bypass, is_asked_for=False)
    if bypass.ranges and not env.problems:
        env.ignore(BYPASS, "has no effect on addresses while the kill switch is off. Remove those")
    return None


def _parse_bypass(text: str) -> Bypass:
    items = text.replace(",", " ").split()
    # A name's last label has a letter, so a mistyped address is not taken for one.
    names = [item for item in items if not {":", "/"} & set(item) and not item.rstrip(".").rpartition(".")[2].isdigit()]
    others = (host_prefix(one) if (one := maybe_address(item)) else item for item in items if item not in names)
    given = parse_routes(",".join(others))
    if everything := next((each for each in given if each.endswith("/0")), None):
        raise ValueError(f"has {everything}, which would let everything pass. List only the ranges that the app needs")
    suffixes = tuple(dict.fromkeys(map(_parse_suffix, names)))
    return Bypass((*given, *suffixes), without_ranges(given, TAILNET_RANGES), suffixes)


def _parse_suffix(text: str) -> str:
    try:
        return parse_dns_name(text.removeprefix("*").strip(".").lower())
    except ValueError:
        raise ValueError(
            f"has {shown(text)}, which is neither a range nor a DNS suffix. Write it like 10.0.0.0/24,home.arpa"
        ) from None
