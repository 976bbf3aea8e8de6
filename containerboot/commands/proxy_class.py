"""`containerbootctl check --proxyclass`: its variables, on top of those that the operator gives each kind of Pod.

It runs on a workstation, so it reads nothing of the machine that it runs on.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from containerboot.base import log
from containerboot.base.errors import Fatal, Refused, shown
from containerboot.base.files import read_file, why_absent
from containerboot.commands.output import BAD, GOOD, print_json, print_row
from containerboot.settings.flags import daemon_flag_mistakes
from containerboot.settings.read import parse_settings

LARGEST_BYTES = 512 * 1024  # YAML is slow to parse.
_EVERY_POD = {
    "KUBERNETES_SERVICE_HOST": "192.0.2.1",
    "POD_IP": "192.0.2.2",
    "POD_NAME": "proxy-0",
    "POD_UID": "uid",
    "TS_KUBE_SECRET": "proxy-0",
    "TS_EXPERIMENTAL_VERSIONED_CONFIG_DIR": "/etc/tsconfig/proxy-0",
    "TS_INTERNAL_APP": "k8s-operator",
    "TS_USERSPACE": "false",
}
_PODS = {
    "an ingress ProxyGroup": {
        "POD_IPS": "192.0.2.2",
        "TS_SERVE_CONFIG": "/etc/proxies/serve-config.json",
        "TS_INGRESS_PROXIES_CONFIG_PATH": "/etc/proxies/ingress-config.json",
        "TS_EXPERIMENTAL_CERT_SHARE": "true",
    },
    "an egress ProxyGroup": {
        "POD_IPS": "192.0.2.2",
        "TS_EGRESS_PROXIES_CONFIG_PATH": "/etc/proxies",
        "TS_ENABLE_HEALTH_CHECK": "true",
    },
    "a Service": {"TS_DEST_IP": "192.0.2.3"},
    "an egress Service": {"TS_TAILNET_TARGET_IP": "192.0.2.3"},
    "an Ingress": {"TS_SERVE_CONFIG": "/etc/tailscaled/proxy-0/serve-config", "TS_USERSPACE": "true"},
    "a Connector": {},
}


class _Variable(Struct, forbid_unknown_fields=True):
    name: str
    value: str = ""


class Verdict(Struct):
    ok: bool
    problems: list[str]
    classes: list[str]


def run(path: str, *, as_json: bool) -> int:
    try:
        classes = dict(_classes(_read(path)))
        if not classes:
            raise Refused("it holds no document of kind ProxyClass")
        problems = [f"ProxyClass {name}: {each}" for name, env in classes.items() for each in _problems(env)]
    except Refused as error:
        classes = {}
        problems = [f"--proxyclass {path} cannot be used: {error}. Correct the file."]
    verdict = Verdict(not problems, [*map(log.clean, problems)], list(classes))
    if as_json:
        print_json(verdict)
    else:
        for problem in verdict.problems:
            print_row("Problem", problem, BAD)
        if verdict.ok:
            for name, env in classes.items():
                print_row(
                    "Result", f"ProxyClass {name}: its {len(env)} variables are valid for every kind of Pod", GOOD
                )
    return 0 if verdict.ok else 1


def _read(path: str) -> list[Any]:
    if (raw := read_file(path, LARGEST_BYTES)) is None:
        raise Refused(why_absent(path))
    try:
        return list(yaml.safe_load_all(raw))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Refused(f"it is not valid YAML at line {line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Refused(f"it is not YAML text: {str(error).splitlines()[0]}") from None


def _classes(documents: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Find each ProxyClass's name and variables, also inside the List that `kubectl get -o yaml` prints."""
    for document in documents:
        listed = _at(document, "items")
        for each in listed if isinstance(listed, list) else [document]:
            if _at(each, "kind") == "ProxyClass":
                env = _at(each, "spec", "statefulSet", "pod", "tailscaleContainer", "env") or []
                if not isinstance(env, list):
                    raise Refused("its env is not a list. Write each variable as - {name: NAME, value: VALUE}")
                yield name if isinstance(name := _at(each, "metadata", "name"), str) else "with no name", env


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _problems(entries: list[Any]) -> Iterator[str]:
    variables = []
    for number, entry in enumerate(entries, 1):
        try:
            variables.append(msgspec.convert(entry, _Variable))
        except msgspec.ValidationError as error:
            name = shown(name) if isinstance(name := _at(entry, "name"), str) else f"variable {number}"
            yield f"{name} is refused by the API server: {error}. Give only a name, and a value in quotes."
    found = {kind: _findings(_EVERY_POD | own, variables) for kind, own in _PODS.items()}
    for text in dict.fromkeys(text for findings in found.values() for text in findings):
        kinds = [kind for kind, findings in found.items() if text in findings]
        yield text if len(kinds) == len(_PODS) else f"in the Pod of {' or '.join(kinds)}: {text}"


def _findings(given: Mapping[str, str], variables: list[_Variable]) -> dict[str, None]:
    """Collect problems and warnings alike, since each means that a variable will not do what it says."""
    environ = dict(given)
    for each in variables:  # As the kubelet does, in order.
        environ[each.name] = re.sub(r"\$\((\w+)\)", lambda name: environ.get(name[1], name[0])[:200], each.value)
    try:
        settings = parse_settings(environ)
    except Fatal as error:
        return dict.fromkeys(error.args)
    return dict.fromkeys([*settings.warnings, *daemon_flag_mistakes(settings.daemon_args)])
