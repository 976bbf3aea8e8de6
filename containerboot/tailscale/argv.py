"""The command lines of tailscaled and of the CLI."""

from collections.abc import Mapping
from typing import NamedTuple

from containerboot.base.addresses import EXIT_ROUTES, maybe_address
from containerboot.settings.flags import daemon_flag
from containerboot.settings.login import Login
from containerboot.settings.model import Settings
from containerboot.tailscale.flag_prefs import SOME_VALUE
from containerboot.tailscale.saved_login import KEY_CHECKSUM, SERVER, without_login

TAGS = "advertise-tags"
# It changes how `set` behaves, and is no pref.
_ACCEPT_RISK = "accept-risk"
_EXIT_NODE_FLAGS = ("exit-node", "exit-node-allow-lan-access")


def daemon_argv(settings: Settings, config_path: str) -> list[str]:
    argv = ["tailscaled", f"--socket={settings.socket}"]
    if settings.kube_secret:
        argv += [f"--state=kube:{settings.kube_secret}", f"--statedir={settings.state_dir or '/tmp'}"]
    elif settings.state_dir:
        argv.append(f"--statedir={settings.state_dir}")
    else:
        argv += ["--state=mem:", "--statedir=/tmp"]
    debug = settings.debug_listener if daemon_flag(settings.daemon_args, "debug") is None else None
    options = {
        "tun": "userspace-networking" if settings.userspace else "",
        "socks5-server": settings.socks5_server,
        "outbound-http-proxy-listen": settings.http_proxy,
        "config": config_path,
        "debug": debug,
    }
    argv += [f"--{name}={value}" for name, value in options.items() if value]
    return [*argv, *_bracket_debug_address(settings)]


def _bracket_debug_address(settings: Settings) -> list[str]:
    """Add the brackets to `--debug=$(POD_IP):9001`, which the operator writes without them on an IPv6 Pod."""
    if not settings.debug_listener:
        return list(settings.daemon_args)
    bare = f"--debug={settings.debug_listener.host}:{settings.debug_listener.port}"
    return [f"--debug={settings.debug_listener}" if word == bare else word for word in settings.daemon_args]


def cli_argv(socket: str, command: str, flags: Mapping[str, str]) -> list[str]:
    """No command line holds the password of a login server: see password_relay.py."""
    shown = {name: without_login(value) if name == SERVER else value for name, value in flags.items()}
    return ["tailscale", f"--socket={socket}", command, *(f"--{name}={value}" for name, value in shown.items())]


class PrefsPlan(NamedTuple):
    up: Mapping[str, str]  # To log in.
    after_up: Mapping[str, str]  # For `set`: what `up` does not take.
    set: Mapping[str, str]  # For `set`, when the saved login is used.
    exit_node: Mapping[str, str]  # For `set` once the node runs, since the CLI must look the peer up.
    tags: tuple[str, ...] | None  # `set` has no flag for them. None: leave them.
    skipped: tuple[str, ...]  # What only `up` would have used.
    record: Mapping[str, str]  # What the environment sets, for the next start to compare with.
    changes: tuple[str, ...]

    def differs_from(self, recorded: Mapping[str, str]) -> bool:
        """Whether any pref is to be set otherwise than at the last start."""
        names = (self.record.keys() | recorded.keys()) - {SERVER, KEY_CHECKSUM}
        return any(self.record.get(name) != recorded.get(name) for name in names)

    @property
    def before_exit_node(self) -> dict[str, str]:
        """The part of `set` that need not wait until the node runs."""
        return {name: value for name, value in self.set.items() if not (self.exit_node and name in _EXIT_NODE_FLAGS)}


def plan_prefs(login: Login, recorded: Mapping[str, str]) -> PrefsPlan:
    """Set what the environment sets, undo what it set last time and no longer does, and leave the rest alone."""
    known = login.known

    def is_pref(name: str) -> bool:
        return name in known and (known[name].set or name == TAGS) and name != _ACCEPT_RISK

    # accept-dns is given at every start, so it can never be dropped.
    record = {name: value for name, value in login.flags.items() if is_pref(name) and name != "accept-dns"}
    dropped = {name: known[name].default for name in recorded if is_pref(name) and name not in login.flags}
    changes = [f"{_as_recorded(name, recorded)} is no longer set, so it goes back to its default" for name in dropped]
    flags = {**login.flags, **dropped}
    if EXIT_ROUTES[1] in recorded.get("advertise-routes", "").split(",") and "advertise-routes" in flags:
        flags.setdefault("advertise-exit-node", "false")  # `set` would keep those two routes, whatever list it gets.
    changes += [
        f"--{name} changes from {recorded[name]!r} to {value!r}"
        for name, value in record.items()
        if recorded.get(name, value) not in (value, SOME_VALUE)
    ]
    exit_node = flags.get("exit-node", "")
    # Before the node runs, `up` takes an address but cannot look a name up.
    is_name = exit_node and not (maybe_address(exit_node) or exit_node.startswith("auto:"))
    late = _EXIT_NODE_FLAGS if is_name else ()
    return PrefsPlan(
        up={name: value for name, value in flags.items() if known[name].up and name not in late},
        after_up={name: value for name, value in flags.items() if not known[name].up},
        set={name: value for name, value in flags.items() if known[name].set},
        exit_node={name: flags[name] for name in (*_EXIT_NODE_FLAGS, _ACCEPT_RISK) if exit_node and name in flags},
        tags=tuple(filter(None, flags[TAGS].split(","))) if TAGS in flags else None,
        skipped=tuple(name for name in flags if not known[name].set and name != TAGS),
        record=record,
        changes=tuple(changes),
    )


def _as_recorded(name: str, recorded: Mapping[str, str]) -> str:
    return f"--{name}" if recorded[name] == SOME_VALUE else f"--{name}={recorded[name]}"
