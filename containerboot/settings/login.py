"""The settings that become flags of `tailscale up` and `tailscale set`."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import NamedTuple

from containerboot.base.addresses import parse_routes
from containerboot.base.errors import shown
from containerboot.settings.environment import Environment
from containerboot.settings.flags import KNOWN_FLAGS, SECRET_FLAGS, Flag, flag_name, parse_flags
from containerboot.settings.values import Hidden, parse_words

CREDENTIAL_VARIABLES = {
    "auth-key": ("TS_AUTHKEY", "TS_AUTH_KEY"),
    "client-secret": ("TS_CLIENT_SECRET",),
    "id-token": ("TS_ID_TOKEN",),
}
FLAG_VARIABLES = {"client-id": "TS_CLIENT_ID", "audience": "TS_AUDIENCE", "hostname": "TS_HOSTNAME"}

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

    @property
    def routes(self) -> tuple[str, ...]:
        return tuple(filter(None, self.flags.get("advertise-routes", "").split(",")))


def read_login(env: Environment, ask_cli: AskCli) -> Login:
    flags = {"accept-dns": str(env.boolean("TS_ACCEPT_DNS")).lower()}
    flags |= {flag: env.text(name) for flag, name in FLAG_VARIABLES.items() if env.text(name)}
    if env.is_set("TS_ROUTES"):
        flags["advertise-routes"] = ",".join(env.parsed("TS_ROUTES", parse_routes) or ())
    credentials = {
        flag: credential for flag, names in CREDENTIAL_VARIABLES.items() if (credential := _credential(env, names))
    }
    _check_combinations(env, credentials)

    words = env.parsed("TS_EXTRA_ARGS", parse_words, secret=True) or ()
    known = KNOWN_FLAGS
    if any(word.startswith("-") and flag_name(word) not in known for word in words):
        known = {**ask_cli(), **known}
    pairs, problems = parse_flags(words, known)
    env.problems += [f"TS_EXTRA_ARGS {problem}." for problem in problems]

    sources = {**FLAG_VARIABLES, "advertise-routes": "TS_ROUTES", "accept-dns": "TS_ACCEPT_DNS"}
    sources = {flag: name for flag, name in sources.items() if env.text(name)}
    for flag, given in pairs:
        if flag in SECRET_FLAGS:
            if flag in credentials:
                env.warnings.append(f"--{flag} in TS_EXTRA_ARGS wins over {credentials[flag].source}. Remove one.")
            if given:
                credentials[flag] = _inline_credential(env, f"--{flag} in TS_EXTRA_ARGS", given)
            continue
        value = _tidy_routes(env, given) if flag == "advertise-routes" else given
        if flag in sources and flags[flag] != value:
            env.warnings.append(
                f"--{flag} is given twice: {shown(value)} from TS_EXTRA_ARGS wins over {shown(flags[flag])}"
                f" from {sources[flag]}. Remove one."
            )
        flags[flag], sources[flag] = value, "earlier in TS_EXTRA_ARGS"
    return Login(flags, credentials, known, env.boolean("TS_AUTH_ONCE"))


def _tidy_routes(env: Environment, given: str) -> str:
    try:
        return ",".join(parse_routes(given))
    except ValueError as error:
        env.problems.append(f"--advertise-routes={shown(given)} in TS_EXTRA_ARGS {error}.")
        return ""


def _credential(env: Environment, names: tuple[str, ...]) -> Credential | None:
    inline = next((name for name in names if env.text(name)), None)
    from_file = next((f"{name}_FILE" for name in names if env.text(f"{name}_FILE")), None)
    if inline and from_file:
        env.problems.append(f"{inline} and {from_file} are both set, so it is unclear which to use. Remove one.")
    if inline:
        return _inline_credential(env, inline, env.text(inline))
    if from_file and env.text(from_file).startswith("tskey-"):
        env.problems.append(f"{from_file} holds a key, not a path. Put it in {from_file.removesuffix('_FILE')}.")
    return Credential(from_file, path=env.text(from_file).removeprefix("file:")) if from_file else None


def as_credential(source: str, value: str) -> Credential:
    if value.startswith("file:"):
        return Credential(source, path=value.removeprefix("file:"), reference=value)
    return Credential(source, reference=value) if value.startswith("arn:aws") else Credential(source, Hidden(value))


def _inline_credential(env: Environment, source: str, value: str) -> Credential:
    if value.startswith(("/", "./", "../", "~/")):
        other_way = f", or use {source}_FILE instead" if source.startswith("TS_") else ""
        env.problems.append(f"{source} holds a path, not a secret. Put file: before the path{other_way}.")
    return as_credential(source, value)


def _check_combinations(env: Environment, credentials: Mapping[str, Credential]) -> None:
    ways = {flag: credential.source for flag, credential in credentials.items()}
    if env.text("TS_AUDIENCE"):
        ways["audience"] = "TS_AUDIENCE"
    for first, second in combinations(ways.values(), 2):
        env.problems.append(f"{first} and {second} are two ways to log in. Remove one.")
    if not env.text("TS_CLIENT_ID"):
        for flag in ("id-token", "audience"):
            if flag in ways:
                env.problems.append(f"{ways[flag]} needs TS_CLIENT_ID. Set it to the federated identity's client ID.")
    elif "auth-key" in ways:
        env.problems.append(f"{ways['auth-key']} and TS_CLIENT_ID are two ways to log in. Remove one.")


def check_unused_in_config_mode(env: Environment, login: Login) -> None:
    """With a config file nothing runs `tailscale up`, so these settings would be ignored."""
    names = [name for name in (*FLAG_VARIABLES.values(), "TS_ACCEPT_DNS") if env.text(name)]
    names += [credential.source for credential in login.credentials.values()]
    if env.is_set("TS_ROUTES"):
        names.append("TS_ROUTES")
    if env.text("TS_EXTRA_ARGS") not in ("", "--accept-dns=false"):
        names.append("TS_EXTRA_ARGS")
    env.problems += [
        f"{name} has no effect with TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR. Move its value into the config file."
        for name in names
    ]
