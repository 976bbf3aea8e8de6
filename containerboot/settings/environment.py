"""A reader of environment variables, which collects what is wrong with them."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from containerboot.base.errors import shown
from containerboot.settings.flags import KNOWN_FLAGS
from containerboot.settings.values import GO_BOOLEANS, closest, parse_boolean, parse_rules, unquote

T = TypeVar("T")

KERNEL_MODE_FIX = "Set TS_USERSPACE=false and give the container NET_ADMIN"
# Read by tailscaled, or set by the operator. Others of the kind look like none of ours, so they pass too.
NOT_OURS = (
    "TS_API_CLIENT_ID",
    "TS_API_CLIENT_SECRET",
    "TS_CERT_SHARE_MODE",
    "TS_DEBUG_ACME_FORCE_RENEWAL",
    "TS_EGRESS_SERVICES_CONFIG_PATH",
    "TS_NO_LOGS_NO_SUPPORT",
    "TS_STATE",
)
COMMON_MISTAKES = {
    "TS_ADVERTISE_ROUTES": "TS_ROUTES",
    "TS_TAGS": "TS_EXTRA_ARGS=--advertise-tags=...",
    "TS_CONTROL_URL": "TS_EXTRA_ARGS=--login-server=...",
    "TS_OAUTH_CLIENT_ID": "TS_CLIENT_ID",
    "TS_OAUTH_CLIENT_SECRET": "TS_CLIENT_SECRET",
    "TS_OAUTH_SECRET": "TS_CLIENT_SECRET",
}
_FOR_THE_CLI = ("TS_EXTRA_ARGS", "TS_ROUTES", "TS_HOSTNAME", "TS_ACCEPT_DNS", "TS_AUTHKEY", "TS_AUTH_KEY")


class Environment:
    """Typed reads that never raise: they add to `problems`, so that one run reports them all."""

    def __init__(self, environ: Mapping[str, str], variables: tuple[str, ...]) -> None:
        self._environ = environ
        self._variables = variables
        self._ignored: set[str] = set()
        self.problems: list[str] = []
        self.warnings: list[str] = []
        self.loose_switches: list[str] = []  # Those that Tailscale's entrypoint would leave at their default.

    def check_encoding(self) -> None:
        self.problems += [
            f"{name} is not UTF-8 text. Save the file that sets it as UTF-8."
            for name in self._variables
            if name not in self._ignored
            and any("\ud800" <= character <= "\udfff" for character in self._environ.get(name, ""))
        ]

    def check_comments(self) -> None:
        """Warn of a comment in a value. `docker run --env-file` keeps it, which can move a path off its volume."""
        self.warnings += [
            f"{name} ends in what looks like a comment, but counts as part of its value. Move it to a line of its own."
            for name in self._variables
            if re.search(r"\s#", text := self.text(name)) and name not in self._ignored and not text.startswith("{")
        ]

    def ignore(self, name: str, why: str) -> None:
        self._ignored.add(name)
        self.warnings.append(f"{name} {why}.")

    def is_set(self, name: str) -> bool:
        """Return whether the variable exists, even empty."""
        return name in self._environ

    def text(self, name: str) -> str:
        assert name in self._variables, name
        return unquote(self._environ.get(name, ""))

    def parsed(self, name: str, parse: Callable[[str], T], *, otherwise: str = "") -> T | None:
        """Return the parsed value, or None. A bad value is a problem, unless `otherwise` says how we run without it."""
        text = self.text(name)
        try:
            return parse(text) if text else None
        except ValueError as error:
            if otherwise:
                self._ignored.add(name)
                self.warnings.append(f"{name}={shown(text)} {error}. Until then {otherwise}.")
            else:
                self.problems.append(f"{name}={shown(text)} {error}.")
            return None

    def words(self, name: str) -> tuple[str, ...]:
        try:
            return parse_rules(self.text(name))
        except ValueError as error:
            self.warnings.append(f"{name} {error}. Until then its quotes are ordinary characters.")
            return tuple(self.text(name).split())

    def boolean(self, name: str, *, default: bool = False) -> bool:
        value = self.parsed(name, parse_boolean, otherwise=f"it is {str(default).lower()}")
        if value is None:
            return default
        raw = self._environ[name]
        meant = str(value).lower()
        if raw not in GO_BOOLEANS and value != default and not name.startswith("CONTAINERBOOT_"):
            self.loose_switches.append(name)
            self.warnings.append(
                f"{name}={shown(raw)} is read as {meant}, where Tailscale's entrypoint would use its default."
                f" Write {name}={meant} so that both agree."
            )
        return value

    def choice(self, name: str, choices: tuple[str, ...]) -> str:
        def parse(text: str) -> str:
            if text.lower() not in choices:
                raise ValueError(f"is not known. Write one of: {', '.join(choices)}")
            return text.lower()

        return self.parsed(name, parse, otherwise="it has no effect") or ""

    def near_misses(self, suggest: Callable[[str], str | None]) -> Iterator[str]:
        """Warn of variables that look meant for us. Acting on them would make a swap of images change routing."""
        # The kubelet sets seven variables for each Service of the namespace, and the operator's are named ts-*.
        services = {name.removesuffix("_SERVICE_HOST") for name in self._environ if name.endswith("_SERVICE_HOST")}
        for name in sorted(self._environ.keys() - {*self._variables, *NOT_OURS}):
            if services and re.sub(r"_(SERVICE_HOST|SERVICE_PORT.*|PORT(_[0-9]+_.*)?)$", "", name) in services:
                continue
            if meant := _probably_meant(name, self._variables, suggest):
                if self.text("TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR") and meant.startswith(_FOR_THE_CLI):
                    meant = "a field of the config file"
                yield f"{name} is not a setting, so it has no effect. You probably meant {meant}."


def _probably_meant(name: str, variables: tuple[str, ...], suggest: Callable[[str], str | None]) -> str | None:
    spelled = name.strip().upper()
    if spelled.startswith("TAILSCALE_"):
        spelled = spelled.replace("TAILSCALE_", "TS_", 1)
    if not spelled.startswith(("TS_", "CONTAINERBOOT_")):
        return None
    if spelled in variables:
        return spelled
    if meant := COMMON_MISTAKES.get(spelled) or suggest(spelled):
        return meant
    if (ours := spelled.replace("TS_", "CONTAINERBOOT_", 1)) in variables:
        return ours
    flag = spelled.removeprefix("TS_").lower().replace("_", "-")
    if flag in KNOWN_FLAGS:
        return f"TS_EXTRA_ARGS=--{flag}{'' if KNOWN_FLAGS[flag].boolean else '=...'}"
    # tailscaled has a hundred TS_DEBUG_ knobs, some of them close to our two.
    return closest(spelled, list(variables), 0.95 if spelled.startswith("TS_DEBUG_") else 0.86)
