"""CONTAINERBOOT_KILL_SWITCH and CONTAINERBOOT_BYPASS. The feature is in features/kill_switch/."""

from typing import NamedTuple

from containerboot.base.addresses import host_prefix, maybe_address, parse_routes
from containerboot.settings.environment import KERNEL_MODE_FIX, Environment
from containerboot.settings.values import parse_boolean

SETTING = "CONTAINERBOOT_KILL_SWITCH"


class KillSwitchSettings(NamedTuple):
    bypass: tuple[str, ...]  # The ranges that the app may reach outside the tunnel, besides its own subnets.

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
    return KillSwitchSettings(bypass)


def _parse_bypass(text: str) -> tuple[str, ...]:
    items = text.replace(",", " ").split()
    ranges = parse_routes(",".join(host_prefix(one) if (one := maybe_address(item)) else item for item in items))
    if everything := next((each for each in ranges if each.endswith("/0")), None):
        raise ValueError(f"has {everything}, which would let everything pass. List only the ranges that the app needs")
    return ranges
