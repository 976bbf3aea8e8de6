"""Reading a cluster from a workstation, with the user's kubeconfig."""

import logging
import os
from typing import Generic, TypeVar

import msgspec
import urllib3
import yaml
from kubernetes import config
from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from msgspec import Struct, field

from containerboot.base.errors import Fatal, shown
from containerboot.kube.start import read_namespace

T = TypeVar("T")

CONNECT_SECONDS, READ_SECONDS = 5, 60
PAGE = 500


class _Paging(Struct):
    rest: str = field(name="continue", default="")


class _Page(Struct, Generic[T]):
    metadata: _Paging
    items: list[T] | None = None


class Cluster:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        logging.basicConfig(format="%(message)s")  # That is how a credential plugin's failure is told.
        configuration = Configuration(retries=False)
        paths = kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        try:
            if any(os.path.exists(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
                self.namespace = _load(paths, context, configuration)
            elif os.environ.get("KUBERNETES_SERVICE_HOST") and not (kubeconfig or context):
                config.load_incluster_config(configuration)
                self.namespace = read_namespace()
            else:
                raise Fatal(f"There is no cluster to ask: {paths} does not exist. Set KUBECONFIG, as for kubectl.")
        except yaml.YAMLError as error:  # Its own words would quote the file, which holds credentials.
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            raise Fatal(f"There is no cluster to ask: {paths} is not YAML at line {line}. Correct it.") from None
        except (config.ConfigException, OSError, ValueError, TypeError, AttributeError) as error:
            raise Fatal(f"There is no cluster to ask: {paths} cannot be used: {error}. Try it with kubectl.") from None
        self.server = str(configuration.host)
        self._client = ApiClient(configuration)

    def list(self, resource: str, namespace: str | None, selector: str, kind: type[T]) -> list[T]:
        """In every namespace if none is given."""
        items: list[T] = []
        paging = _Paging()
        while True:
            query = [("labelSelector", selector), ("limit", PAGE), ("continue", paging.rest)]
            try:
                page = msgspec.json.decode(self._get(resource, namespace, query), type=_Page[kind])  # type: ignore[valid-type]
            except msgspec.DecodeError as error:
                raise Fatal(f"{self.server} is not a Kubernetes API server: {error}. Check --context.") from None
            items += page.items or ()
            if not (paging := page.metadata).rest:
                return items

    def _get(self, resource: str, namespace: str | None, query: object) -> bytes:
        path = f"/api/v1/namespaces/{{namespace}}/{resource}" if namespace else f"/api/v1/{resource}"
        headers = {"Accept": "application/json", "Accept-Encoding": "gzip"}
        request = self._client.param_serialize(
            "GET", path, {"namespace": namespace}, query, headers, auth_settings=["BearerToken"]
        )
        try:
            response = self._client.call_api(*request, _request_timeout=(CONNECT_SECONDS, READ_SECONDS))
            body: bytes = response.read()
        except (urllib3.exceptions.HTTPError, ApiException, OSError) as error:
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            why = getattr(cause, "strerror", None) or " ".join(str(cause).split())[:200]
            raise Fatal(f"The cluster at {self.server} cannot be reached: {why}. Check --context.") from None
        if response.status == 401:
            raise Fatal(f"The cluster at {self.server} does not accept your credentials. Log in again, as for kubectl.")
        if response.status == 403:
            where = f"in namespace {namespace}" if namespace else "in every namespace"
            raise Fatal(f"You have no permission to list {resource} {where}. Ask for list on pods and secrets there.")
        if response.status != 200:
            raise Fatal(f"The cluster at {self.server} answered {response.status} to a list of {resource}. Try again.")
        return body


def _load(paths: str, context: str | None, configuration: Configuration) -> str:
    """The context's namespace. The file is never written to, even for a token that was renewed."""
    merged = config.kube_config.KubeConfigMerger(paths).config
    contexts = {each["name"]: each["context"] for each in merged["contexts"]} if merged else {}
    name = context or (merged and merged.safe_get("current-context"))
    if name not in contexts:
        lack = f"no context {shown(name)}" if name else "no current context"
        fix = f"Give --context one of: {', '.join(contexts)}" if contexts else "Set KUBECONFIG, as for kubectl"
        raise Fatal(f"There is no cluster to ask: {paths} has {lack}. {fix}.")
    config.load_kube_config(paths, name, configuration, persist_config=False)
    return str(contexts[name].safe_get("namespace") or "default")
