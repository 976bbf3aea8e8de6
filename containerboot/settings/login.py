"""The settings that become flags of `tailscale up` and `tailscale set`."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

from containerboot.base.errors import shown
from containerboot.settings.environment import Environment
from containerboot.settings.flag_values import PARSERS, Given, contradictions, parse_advertised, refused_by_up
from containerboot.settings.flags import KNOWN_FLAGS, SECRET_FLAGS, Flag, flag_name, parse_flags
from containerboot.settings.values import GO_BOOLEANS, Hidden

CREDENTIAL_VARIABLES = {
    "auth-key": ("TS_AUTHKEY", "TS_AUTH_KEY"),
    "client-secret": ("TS_CLIENT_SECRET",),
    "id-token": ("TS_ID_TOKEN",),
}
FLAG_VARIABLES = {"client-id": "TS_CLIENT_ID", "audience": "TS_AUDIENCE", "hostname": "TS_HOSTNAME"}
_KEY = r"[th]skey-.*|[0-9a-f]{48}"  # The last is a key of Headscale before v0.28.
_OAUTH_PREFIX = "tskey-client-"

AskCli = Callable[[], Mapping[str, Flag]]


class Credential(NamedTuple):
    """A key or token, or where to find it."""

    source: str
    given: Hidden | None = None
    path: str = ""
    reference: str = ""  # `file:PATH` or an AWS ARN. It is no secret, and is the CLI's to resolve.


class Login(NamedTuple):
    flags: Mapping[str, str]  # Never a secret: those are in `credentials`.
    credentials: Mapping[str, Credential]
    known: Mapping[str, Flag]
    once: bool
    refusals: tuple[str, ...] = ()  # Why `tailscale up` must not run. A saved login works in spite of these.
    # Of another key or server. Tailscale's entrypoint obeys those if TS_AUTH_ONCE is a word that it cannot read.
    ignores_changes: bool = False

    @property
    def routes(self) -> tuple[str, ...]:
        return tuple(filter(None, self.flags.get("advertise-routes", "").split(",")))

    @property
    def needs_web_request(self) -> bool:
        """Whether the CLI may have to fetch its key, as for OAuth. A key in a file may be an OAuth secret."""
        key = self.credentials.get("auth-key")
        is_plain = not key or bool(key.given and not key.given.value.startswith(_OAUTH_PREFIX))
        return not is_plain or "client-id" in self.flags or bool(self.credentials.keys() - {"auth-key"})


def read_login(env: Environment, ask_cli: AskCli) -> Login:
    once = env.boolean("TS_AUTH_ONCE")
    refusals: list[str] = []
    variables = _variables(env)
    credentials = _credentials(env, refusals)

    words = env.words("TS_EXTRA_ARGS")
    known = KNOWN_FLAGS
    if any(word.startswith("-") and flag_name(word) not in known for word in words):
        known = {**ask_cli(), **known}
    pairs, problems = parse_flags(words, known)
    unusable = [f"TS_EXTRA_ARGS {problem}." for problem in problems]
    given = dict(variables)
    for flag, value in pairs:
        if flag not in SECRET_FLAGS:
            _add_flag(env, given, Given(flag, value, "TS_EXTRA_ARGS"), unusable)
        elif value:
            if flag in credentials:
                env.warnings.append(f"--{flag} in TS_EXTRA_ARGS wins over {credentials[flag].source}. Remove one.")
            credentials[flag] = _inline_credential(f"--{flag} in TS_EXTRA_ARGS", value, refusals)
    unusable += contradictions(given)
    refusals += refused_by_up(given)
    if not unusable:
        refusals += _incomplete_credentials(credentials, given)
    elif once:
        # Under TS_AUTH_ONCE Tailscale's entrypoint reads only --accept-dns, until it has to log in. So do we then:
        # half of a mistyped line is not what was meant, and a flag that we do not know is not put back to its default.
        given = variables | {flag: each for flag, each in given.items() if flag == "accept-dns"}
        known = {flag: known[flag] for flag in ("accept-dns", *given)}
        refusals += unusable
        env.warnings.append("TS_EXTRA_ARGS has a mistake, so none of it is applied and the prefs stay as they are.")
    else:
        env.problems += unusable
    flags = {"accept-dns": "false"} | {flag: each.value for flag, each in given.items()}
    ignores_changes = once and "TS_AUTH_ONCE" not in env.loose_switches
    return Login(flags, credentials, known, once, tuple(refusals), ignores_changes)


def config_file_login(env: Environment) -> Login:
    """Warn of the login settings that are set: with a config file, nothing runs `tailscale up`."""
    secrets = [name + suffix for names in CREDENTIAL_VARIABLES.values() for name in names for suffix in ("", "_FILE")]
    for name in (*secrets, *FLAG_VARIABLES.values(), "TS_ROUTES", "TS_ACCEPT_DNS", "TS_EXTRA_ARGS"):
        if env.text(name) not in ("", "--accept-dns=false"):
            env.ignore(name, "has no effect with TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR. Put it in the config file")
    return Login({"accept-dns": "false"}, {}, KNOWN_FLAGS, env.boolean("TS_AUTH_ONCE"))


def _variables(env: Environment) -> dict[str, Given]:
    given = {flag: Given(flag, env.text(name), name) for flag, name in FLAG_VARIABLES.items() if env.text(name)}
    if env.text("TS_ACCEPT_DNS"):
        given["accept-dns"] = Given("accept-dns", str(env.boolean("TS_ACCEPT_DNS")).lower(), "TS_ACCEPT_DNS")
    if env.is_set("TS_ROUTES"):
        routes = env.parsed("TS_ROUTES", parse_advertised) or ""
        given["advertise-routes"] = Given("advertise-routes", routes, "TS_ROUTES")
    return given


def _add_flag(env: Environment, given: dict[str, Given], typed: Given, unusable: list[str]) -> None:
    flag = typed.flag
    try:
        value = PARSERS[flag](typed.value) if flag in PARSERS else typed.value
    except ValueError as error:
        unusable.append(f"{typed} {error}.")
        return
    if flag == "advertise-tags" and value.count(":") > typed.value.count(":"):
        env.warnings.append(f"{typed} lacks the prefix tag:, which v1.94 demands, so it is added. Write {value}.")
    if (earlier := given.get(flag)) and earlier.value not in ("", value):
        source = "earlier in TS_EXTRA_ARGS" if earlier.variable == typed.variable else earlier.variable
        env.warnings.append(
            f"--{flag} is given twice: {shown(value)} from TS_EXTRA_ARGS wins over {shown(earlier.value)}"
            f" from {source}. Remove one."
        )
    given[flag] = typed._replace(value=value)


def as_credential(source: str, value: str) -> Credential:
    if value.startswith("file:") and re.fullmatch(_KEY, key := value.removeprefix("file:")):
        return Credential(source, Hidden(key))  # As a path it would be on the CLI's command line.
    if value.startswith("file:"):
        return Credential(source, path=value.removeprefix("file:"), reference=value)
    return Credential(source, reference=value) if value.startswith("arn:aws") else Credential(source, Hidden(value))


def _inline_credential(source: str, value: str, refusals: list[str]) -> Credential:
    if value.startswith(("/", "./", "../", "~/")):
        other_way = f", or use {source}_FILE instead" if source.startswith("TS_") else ""
        refusals.append(f"{source} holds a path, not a secret. Put file: before the path{other_way}.")
    return as_credential(source, value)


def _credentials(env: Environment, refusals: list[str]) -> dict[str, Credential]:
    def first_set(suffix: str) -> dict[str, str]:
        return {
            flag: name
            for flag, names in CREDENTIAL_VARIABLES.items()
            if (name := next((name + suffix for name in names if env.text(name + suffix)), ""))
        }

    inline = first_set("")
    in_files = first_set("_FILE")
    credentials = {flag: _inline_credential(name, env.text(name), refusals) for flag, name in inline.items()}
    ways = [*inline.values(), *(["TS_AUDIENCE"] if env.text("TS_AUDIENCE") else [])]
    if ways:
        # Tailscale's entrypoint has no _FILE variables, so people export the file's content from a wrapper.
        for name in in_files.values():
            env.ignore(name, f"has no effect, since {ways[0]} is set too. One of them is enough")
    else:
        ways = list(in_files.values())
        for flag, name in in_files.items():
            if re.fullmatch(_KEY, env.text(name).removeprefix("file:")):
                refusals.append(f"{name} holds a key, not a path. Put it in {name.removesuffix('_FILE')}.")
            else:
                credentials[flag] = Credential(name, path=env.text(name).removeprefix("file:"))
    refusals += [f"{first} and {second} are two ways to log in. Remove one." for first, second in combinations(ways, 2)]
    if "auth-key" in credentials and env.text("TS_CLIENT_ID"):
        env.warnings.append(f"TS_CLIENT_ID has no effect, since {credentials['auth-key'].source} is set. Remove one.")
    return credentials


def _incomplete_credentials(credentials: Mapping[str, Credential], given: Mapping[str, Given]) -> Iterator[str]:
    """Name what the credential in use lacks. The CLI prefers a key, then a client secret, then an identity."""
    values = {flag: each.value for flag, each in given.items()}
    token = credentials["id-token"].source if "id-token" in credentials else ""
    token = token or (given["audience"].name if values.get("audience") else "")
    minter = ""
    if key := credentials.get("auth-key") or credentials.get("client-secret"):
        if key.given and key.given.value.startswith(_OAUTH_PREFIX):
            minter = f"{key.source} holds an OAuth secret, which"
            yield from _bad_options(key.source, key.given.value, ("ephemeral", "preauthorized", "baseURL"))
    elif token and values.get("client-id"):
        minter = token
        yield from _bad_options(given["client-id"].name, values["client-id"], ("ephemeral", "preauthorized"))
    elif token:
        yield f"{token} needs TS_CLIENT_ID. Set it to the federated identity's client ID."
    elif values.get("client-id"):
        yield f"{given['client-id'].name} cannot log in alone. Add TS_CLIENT_SECRET, TS_ID_TOKEN or TS_AUDIENCE."
    if minter and not values.get("advertise-tags"):
        yield f"{minter} can only log in a tagged node. Add --advertise-tags=tag:NAME to TS_EXTRA_ARGS."


def _bad_options(source: str, value: str, names: tuple[str, ...]) -> Iterator[str]:
    """Name the mistakes in the options that follow a secret's `?`, without showing any of the secret."""
    options = [option.partition("=") for option in value.partition("?")[2].split("&") if option]
    if any(name not in names or (name != "baseURL" and text not in ("", *GO_BOOLEANS)) for name, _, text in options):
        yield f"{source} has a wrong option after its '?'. Write it like ?ephemeral=false&preauthorized=true."
