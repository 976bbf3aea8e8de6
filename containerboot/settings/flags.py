"""The flags of `tailscale up` and `tailscale set`, and how TS_EXTRA_ARGS is read."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from containerboot.base.errors import shown
from containerboot.settings.values import BOOLEANS, closest

SWITCHES = ("cleanup", "encrypt-state", "hardware-attestation", "no-logs-no-support", "syslog", "version")
WITH_VALUE = (
    *("bird-socket", "config", "debug", "outbound-http-proxy-listen", "port", "socket", "socks5-server"),
    *("state", "statedir", "syspolicy-file", "tun", "verbose"),
)


class Flag(NamedTuple):
    up: bool
    set: bool
    boolean: bool
    default: str = ""


def _switch(default: str = "false", *, up: bool = True, set_: bool = True) -> Flag:
    return Flag(up, set_, True, default)


def _text(default: str = "", *, up: bool = True, set_: bool = True) -> Flag:
    return Flag(up, set_, False, default)


# Known without asking the CLI, which costs two processes and may not be there for `containerbootctl check`.
# A lab test keeps this in step with both supported versions; a newer CLI is asked about the flags missing here.
KNOWN_FLAGS: Mapping[str, Flag] = {
    "accept-dns": _switch("true"),
    "accept-risk": _text(),
    "accept-routes": _switch(),
    "advertise-connector": _switch(),
    "advertise-exit-node": _switch(),
    "advertise-routes": _text(),
    "exit-node": _text(),
    "exit-node-allow-lan-access": _switch(),
    "hostname": _text(),
    "netfilter-mode": _text("on"),
    "operator": _text(),
    "report-posture": _switch(),
    "shields-up": _switch(),
    "snat-subnet-routes": _switch("true"),
    "ssh": _switch(),
    "stateful-filtering": _switch(),
    "advertise-tags": _text(set_=False),
    "audience": _text(set_=False),
    "auth-exchange-attempts": _text("1", set_=False),
    "auth-key": _text(set_=False),
    "client-id": _text(set_=False),
    "client-secret": _text(set_=False),
    "force-reauth": _switch(set_=False),
    "host-routes": _switch("true", set_=False),
    "id-token": _text(set_=False),
    "json": _switch(set_=False),
    "login-server": _text(set_=False),
    "qr": _switch(set_=False),
    "qr-format": _text("auto", set_=False),
    "reset": _switch(set_=False),
    "timeout": _text("0s", set_=False),
    "auto-update": _switch(up=False),
    "nickname": _text(up=False),
    "relay-server-port": _text(up=False),
    "relay-server-static-endpoints": _text(up=False),
    "remote-config": _switch(up=False),
    "sync": _switch("true", up=False),
    "update-check": _switch("true", up=False),
    "webclient": _switch(up=False),
}
OLDER_SPELLINGS = {"authkey": "auth-key", "posture-checking": "report-posture"}
SECRET_FLAGS = ("auth-key", "client-secret", "id-token")


def flag_name(word: str) -> str:
    name = word.lstrip("-").partition("=")[0]
    return OLDER_SPELLINGS.get(name, name)


def parse_flags(words: tuple[str, ...], known: Mapping[str, Flag]) -> tuple[list[tuple[str, str]], list[str]]:
    """Return the (name, value) pairs in order, and the mistakes. No message shows a word that may be a key."""
    pairs: list[tuple[str, str]] = []
    problems: list[str] = []
    rest = list(reversed(words))
    while rest:
        word = rest.pop()
        if word == "--" and not rest:
            break
        if not word.startswith("-"):
            after = f"after --{pairs[-1][0]}" if pairs else "at its start"
            problems.append(f"has a word {after} that belongs to no flag. Write each flag as --name or --name=value")
            continue
        name = flag_name(word)
        (_, equals, value) = word.partition("=")
        flag = known.get(name)
        next_is_value = not equals and bool(rest) and not rest[-1].startswith("-")
        if flag is None:
            guess = closest(name, list(known), 0.75)
            fix = f"Write --{guess}" if guess else "`tailscale up --help` lists the flags"
            problems.append(f"has {shown('--' + name)}, which neither `tailscale up` nor `tailscale set` takes. {fix}")
            if next_is_value:
                rest.pop()
        elif not flag.boolean:
            if equals or next_is_value:
                pairs.append((name, value if equals else rest.pop()))
            elif name in SECRET_FLAGS:  # What `--auth-key $KEY` leaves once the key is no longer needed.
                pairs.append((name, ""))
            else:
                problems.append(f"has --{name} with no value. Write --{name}=VALUE")
        elif next_is_value and rest[-1].lower() in BOOLEANS:
            given = rest.pop()
            meant = str(BOOLEANS[given.lower()]).lower()
            problems.append(f"has '--{name} {given}', but a switch takes no separate value. Write --{name}={meant}")
        elif equals and value.lower() not in BOOLEANS:
            problems.append(f"gives --{name} the value {shown(value)}. Write --{name}=true or --{name}=false")
        else:
            pairs.append((name, str(not equals or BOOLEANS[value.lower()]).lower()))
    return pairs, problems


def parse_help(up_help: str, set_help: str) -> dict[str, Flag]:
    """Return the flags that the CLI's own help lists. It prints a switch as `--x, --x=false`."""

    def listed(text: str) -> dict[str, bool]:
        return {name: bool(comma) for name, comma in re.findall(r"^ +--([a-z0-9-]+)(,?)", text, re.MULTILINE)}

    up = listed(up_help)
    set_ = listed(set_help)
    return {name: Flag(name in up, name in set_, boolean) for name, boolean in (set_ | up).items()}


def daemon_flag(words: tuple[str, ...], name: str) -> str | None:
    """Return the value that tailscaled will take for a text flag, which is the last one given."""
    value = None
    for word, following in zip(words, (*words[1:], ""), strict=False):
        if word.startswith("-") and flag_name(word) == name:
            value = word.partition("=")[2] if "=" in word else following
    return value


def daemon_flag_mistakes(words: tuple[str, ...]) -> Iterator[str]:
    """Name the first mistake in tailscaled's flags, which is where tailscaled itself would stop."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.lstrip("-").partition("=")
        if not word.startswith("-"):
            fault = "a word that belongs to no flag", "Write each flag as --name or --name=value"
        elif name not in (*SWITCHES, *WITH_VALUE):
            guess = closest(name, [*SWITCHES, *WITH_VALUE], 0.75)
            fault = f"the unknown flag {shown('--' + name)}", f"Write --{guess}" if guess else "Remove it"
        elif name in SWITCHES:
            continue
        elif (given := value if equals else next(rest, None)) is None:
            fault = f"--{name} with no value", f"Write --{name}=VALUE"
        elif name in ("port", "verbose") and not given.removeprefix("-").isdigit():
            fault = f"--{name}={shown(given)}", "Write a number"
        else:
            continue
        yield f"TS_TAILSCALED_EXTRA_ARGS has {fault[0]}, so tailscaled will not start. {fault[1]}."
        return
