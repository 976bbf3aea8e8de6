"""Reading a cluster from a workstation, with the user's kubeconfig."""

from typing import Generic, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from msgspec import Struct, field

from containerboot.base.errors import Fatal, Transient
from containerboot.commands.kubeconfig import load_access
from containerboot.kube.transport import send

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
        self._access = load_access(kubeconfig, context)
        self.server, self.namespace = self._access.server, self._access.namespace

    def list(self, resource: str, namespace: str | None, selector: str, kind: type[T]) -> list[T]:
        """In every namespace if none is given."""
        items: list[T] = []
        paging = _Paging()
        while True:
            query = urlencode({"labelSelector": selector, "limit": PAGE, "continue": paging.rest})
            try:
                page = msgspec.json.decode(self._get(resource, namespace, query), type=_Page[kind])  # type: ignore[valid-type]
            except msgspec.DecodeError as error:
                raise Fatal(f"{self.server} is not a Kubernetes API server: {error}. Check --context.") from None
            items += page.items or ()
            if not (paging := page.metadata).rest:
                return items

    def _get(self, resource: str, namespace: str | None, query: str) -> bytes:
        scope = f"namespaces/{quote(namespace, safe='')}/" if namespace else ""
        url = f"{self.server}/api/v1/{scope}{resource}?{query}"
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
            where = f"in namespace {namespace}" if namespace else "in every namespace"
            raise Fatal(f"You have no permission to list {resource} {where}. Ask for list on pods and secrets there.")
        if response.status != 200:
            raise Fatal(f"The cluster at {self.server} answered {response.status} to a list of {resource}. Try again.")
        return response.body
