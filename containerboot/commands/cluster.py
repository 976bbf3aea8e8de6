"""Reading a cluster from a workstation, with the user's kubeconfig."""

import ipaddress
import logging
import os
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec
import urllib3
import yaml
from kubernetes import config
from kubernetes.client.configuration import Configuration
from kubernetes.client.rest import RESTClientObject, should_bypass_proxies
from msgspec import Struct, field

from containerboot.base.errors import Fatal, Transient, shown
from containerboot.kube.objects import ConfigMap, EndpointSlice, Event, Ingress, Pod, Secret, Service
from containerboot.kube.service_account import read_namespace
from containerboot.kube.transport import rest_client, send

T = TypeVar("T")

CONNECT_SECONDS = 5
READ_SECONDS = 60
PAGE = 500
LOG_LINES = 2000
LOG_BYTES = 1_000_000
_RESOURCES: dict[type, str] = {
    ConfigMap: "configmaps",
    EndpointSlice: "endpointslices",
    Event: "events",
    Ingress: "ingresses",
    Pod: "pods",
    Secret: "secrets",
    Service: "services",
}
_GROUPS = {"endpointslices": "apis/discovery.k8s.io/v1", "ingresses": "apis/networking.k8s.io/v1"}
# The package checks little of a kubeconfig's shape, so a wrong one can raise any of these.
_UNUSABLE = (
    config.ConfigException,
    urllib3.exceptions.HTTPError,
    OSError,
    ValueError,
    TypeError,
    AttributeError,
    KeyError,
)


class _Paging(Struct):
    rest: str = field(name="continue", default="")


class _Page(Struct, Generic[T]):
    metadata: _Paging
    items: list[T] | None = None


class Denied(Fatal):
    def __init__(self, verb: str, resource: str, namespace: str | None) -> None:
        self.permission = f"{verb} {resource} {f'in namespace {namespace}' if namespace else 'in every namespace'}"
        super().__init__(f"You have no permission to {self.permission}. Ask for it.")


class Cluster:
    """It only reads. A namespace of None means all."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._access = load_access(kubeconfig, context)
        self.server = self._access.server
        self.namespace = self._access.namespace

    def list(self, kind: type[T], namespace: str | None, labels: str = "", fields: str = "") -> list[T]:
        items: list[T] = []
        paging = _Paging()
        while True:
            query = {"labelSelector": labels, "fieldSelector": fields, "limit": PAGE, "continue": paging.rest}
            body = self._read("list", _RESOURCES[kind], namespace, f"?{urlencode(query)}")
            page = self._decode(body or b"", _Page[kind])  # type: ignore[valid-type]
            items += page.items or ()
            if not (paging := page.metadata).rest:
                return items

    def get(self, kind: type[T], namespace: str, name: str) -> T | None:
        body = self._read("get", _RESOURCES[kind], namespace, f"/{quote(name, safe='')}")
        return None if body is None else self._decode(body, kind)

    def log(self, pod: Pod, container: str, **options: object) -> str:
        """Return the end of a container's log, or nothing if its kubelet does not give it."""
        query = urlencode({"container": container, "tailLines": LOG_LINES, "limitBytes": LOG_BYTES, **options})
        rest = f"/{quote(pod.metadata.name, safe='')}/log?{query}"
        return (self._read("get", "pods/log", pod.metadata.namespace, rest) or b"").decode(errors="replace")

    def _decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Fatal(f"{self.server} is not a Kubernetes API server: {error}. Check --context.") from None

    def _read(self, verb: str, resource: str, namespace: str | None, rest: str) -> bytes | None:
        scope = f"namespaces/{quote(namespace, safe='')}/" if namespace else ""
        url = f"{self.server}/{_GROUPS.get(resource, 'api/v1')}/{scope}{resource.partition('/')[0]}{rest}"
        headers = {"Accept": "application/json", "Accept-Encoding": "gzip", **self._access.credentials()}
        try:
            response = send(self._access.client, "GET", url, headers, None, (CONNECT_SECONDS, READ_SECONDS))
        except Transient as error:
            proxy = self._access.proxy
            way, fix = (f" through the proxy {proxy}", "that proxy and --context") if proxy else ("", "--context")
            raise Fatal(f"The cluster at {self.server} cannot be reached{way}: {error}. Check {fix}.") from None
        if response.status == 401:
            raise Fatal(f"The cluster at {self.server} does not accept your credentials. Log in again, as for kubectl.")
        if response.status == 403:
            raise Denied(verb, resource, namespace)
        if response.status == 200:
            return response.body
        if resource == "pods/log" or (response.status, verb) == (404, "get"):
            return None
        raise Fatal(f"The cluster at {self.server} answered {response.status} to a {verb} of {resource}. Try again.")


class Access(NamedTuple):
    configuration: Configuration
    client: RESTClientObject
    namespace: str
    proxy: str

    @property
    def server(self) -> str:
        return str(self.configuration.host)

    def credentials(self) -> dict[str, str]:
        """Return the headers for one request. A token that has expired is renewed first."""
        headers = {each["key"]: str(each["value"]).strip() for each in self.configuration.auth_settings().values()}
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise Fatal(f"The token for {self.server} is not one line of text. Correct it in the kubeconfig.")
        return headers


def load_access(kubeconfig: str | None, context: str | None) -> Access:
    logging.basicConfig(format="%(message)s")  # That is how a credential plugin's failure is told.
    configuration = Configuration()
    proxy = ""
    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    found = [path for path in map(os.path.expanduser, paths.split(os.pathsep)) if os.path.exists(path)]
    try:
        if found:
            namespace, proxy = _load([path for path in found if os.path.getsize(path)], paths, context, configuration)
        elif os.environ.get("KUBERNETES_SERVICE_HOST") and not (kubeconfig or context):
            config.load_incluster_config(configuration)
            namespace = read_namespace()
        else:
            raise Fatal(f"There is no cluster to ask: {paths} does not exist. Set KUBECONFIG, as for kubectl.")
        client = rest_client(configuration)
        proxy = proxy or _proxy_from_environment(configuration.host)
    except yaml.YAMLError as error:  # Its own words would quote the file, which holds credentials.
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise Fatal(f"There is no cluster to ask: {paths} is not YAML at line {line}. Correct it.") from None
    except _UNUSABLE as error:
        raise Fatal(f"There is no cluster to ask: {paths} cannot be used: {error}. Try it with kubectl.") from None
    if proxy:
        _send_through(proxy, client)
    return Access(configuration, client, namespace, proxy)


def _load(files: list[str], as_given: str, context: str | None, configuration: Configuration) -> tuple[str, str]:
    """Load a kubeconfig, and return the context's namespace and proxy-url. No file is written, even for a new token."""
    merger = config.kube_config.KubeConfigMerger(os.pathsep.join(files))
    contexts = {each["name"]: each["context"] for each in merger.config["contexts"]} if merger.config else {}
    # For kubectl the first file that names one wins. For the package it would be the last.
    name = context or next(filter(None, (each.get("current-context") for each in merger.config_files.values())), None)
    if name not in contexts:
        lack = f"no context {shown(name)}" if name else "no current context"
        fix = f"Give --context one of: {', '.join(contexts)}" if contexts else "Set KUBECONFIG, as for kubectl"
        raise Fatal(f"There is no cluster to ask: {as_given} has {lack}. {fix}.")
    config.load_kube_config(os.pathsep.join(files), name, configuration, persist_config=False)
    cluster = merger.config["clusters"].get_with_name(contexts[name]["cluster"])["cluster"]
    return str(contexts[name].safe_get("namespace") or "default"), str(cluster.safe_get("proxy-url") or "")


def _proxy_from_environment(server: str) -> str:
    """Return the proxy that kubectl would use: it reads the name in capitals first, and skips loopback."""

    def read(name: str) -> str:
        return os.environ.get(name.upper()) or os.environ.get(name, "")

    url = urlsplit(server)
    with suppress(ValueError):
        if url.hostname == "localhost" or ipaddress.ip_address(url.hostname or "").is_loopback:
            return ""
    proxy = read(f"{url.scheme}_proxy")
    if not proxy or should_bypass_proxies(server, read("no_proxy")):
        return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _send_through(proxy: str, client: RESTClientObject) -> None:
    options = client.pool_manager.connection_pool_kw
    try:
        url = urlsplit(proxy)
        user = unquote(url.username or "")
        password = unquote(url.password or "")
        if url.scheme in ("socks5", "socks5h"):
            from urllib3.contrib.socks import SOCKSProxyManager

            # As in Go, the proxy looks the name up. Only tailscaled's may know a MagicDNS name.
            address = f"socks5h://{url.netloc.rpartition('@')[2]}"
            client.pool_manager = SOCKSProxyManager(address, user or None, password or None, **options)
        else:
            login = urllib3.make_headers(proxy_basic_auth=f"{user}:{password}") if user else None
            client.pool_manager = urllib3.ProxyManager(proxy, proxy_headers=login, **options)
    except ImportError:
        raise Fatal(f"The proxy {proxy} needs the Python package PySocks. Install it.") from None
    except ValueError:
        raise Fatal(
            f"The proxy {proxy} cannot be used. In proxy-url or HTTPS_PROXY, write http://, https:// or socks5://, and"
            " then HOST:PORT."
        ) from None
