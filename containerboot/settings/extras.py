"""Our own features for sidecars. Each is off unless its variable is set, and only then is this file loaded."""

import re

from containerboot.base.addresses import host_prefix, maybe_address, parse_routes
from containerboot.settings.environment import Environment
from containerboot.settings.model import Settings
from containerboot.settings.serve_words import SETTING, UDP, parse_shorthand
from containerboot.settings.values import parse_boolean

KILL_SWITCH = "CONTAINERBOOT_KILL_SWITCH"
_KERNEL_FIX = "Set TS_USERSPACE=false and give the container NET_ADMIN"


def with_extras(env: Environment, settings: Settings) -> Settings:
    settings = _with_kill_switch(env, _with_serve(env, settings))
    cert_dir, owner = env.text("CONTAINERBOOT_CERT_DIR"), env.parsed("CONTAINERBOOT_CERT_OWNER", _parse_owner)
    if owner and not cert_dir:
        env.ignore("CONTAINERBOOT_CERT_OWNER", "has no effect without CONTAINERBOOT_CERT_DIR. Set that, or remove this")
    if cert_dir and settings.cert_share:
        env.problems.append("CONTAINERBOOT_CERT_DIR cannot be used with TS_EXPERIMENTAL_CERT_SHARE. Remove one.")
    logs_out = env.boolean("CONTAINERBOOT_LOGOUT")
    # A PeerRelay's Pod is not told that it is the operator's.
    if logs_out and (
        settings.operator_app.startswith("k8s-operator") or (settings.config_dir and settings.state_secret)
    ):
        env.problems.append(
            "CONTAINERBOOT_LOGOUT cannot be used in a Pod of the operator's, which would have no key to log in again."
            " Remove it."
        )
    is_quiet = env.choice("CONTAINERBOOT_DAEMON_LOG", ("all", "quiet")) == "quiet"
    return settings._replace(cert_dir=cert_dir, cert_owner=owner, logs_out=logs_out, quiet_daemon=is_quiet)


def _with_serve(env: Environment, settings: Settings) -> Settings:
    words, problems = parse_shorthand(env.words(SETTING))
    env.problems += problems
    if env.text(SETTING) and settings.serve_config:
        env.problems.append(f"{SETTING} and TS_SERVE_CONFIG both say what to serve. Remove one.")
    udp = tuple(word for word in words if word.kind == UDP)
    if udp and settings.userspace:
        env.problems.append(f"{SETTING} has {udp[0]}, and UDP needs kernel networking. {_KERNEL_FIX}.")
    if any(word.service for word in words):
        settings = settings._replace(
            auto_advertise=env.boolean("TS_EXPERIMENTAL_SERVICE_AUTO_ADVERTISEMENT", default=True)
        )
    return settings._replace(serve_words=tuple(word for word in words if word.kind != UDP), udp_words=udp)


def _with_kill_switch(env: Environment, settings: Settings) -> Settings:
    # Not `boolean`: a mistyped value must not leave the app unprotected.
    is_on = bool(env.parsed(KILL_SWITCH, parse_boolean))
    bypass = env.parsed("CONTAINERBOOT_BYPASS", _parse_bypass) or ()
    if not is_on:
        if bypass and not env.problems:
            env.ignore("CONTAINERBOOT_BYPASS", f"has no effect without {KILL_SWITCH}=true. Set that, or remove this")
        return settings
    if settings.userspace:
        env.problems.append(f"{KILL_SWITCH} needs kernel networking, or the app has no tunnel to use. {_KERNEL_FIX}.")
    if not (settings.config_dir or settings.login.flags.get("exit-node")):
        env.problems.append(f"{KILL_SWITCH} needs an exit node. Add --exit-node=NAME to TS_EXTRA_ARGS.")
    if settings.socks5_server or settings.http_proxy:
        env.warnings.append(
            f"{KILL_SWITCH} does not cover tailscaled's SOCKS5 and HTTP proxies, whose traffic is its own. Have the app"
            " connect directly."
        )
    return settings._replace(kill_switch=True, bypass=bypass)


def _parse_bypass(text: str) -> tuple[str, ...]:
    items = text.replace(",", " ").split()
    ranges = parse_routes(",".join(host_prefix(one) if (one := maybe_address(item)) else item for item in items))
    if everything := next((each for each in ranges if each.endswith("/0")), None):
        raise ValueError(f"has {everything}, which would let everything pass. List only the ranges that the app needs")
    return ranges


def _parse_owner(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,9})", text)):
        raise ValueError("is not a user's and a group's number. Write it like 999:999")
    return int(found[1]), int(found[2])
