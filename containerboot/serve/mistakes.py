"""What tailscaled accepts in a serve config, but cannot be what was meant."""

from collections.abc import Iterator

from containerboot.base.errors import shown
from containerboot.serve.model import PLACEHOLDER, TOP, ServeConfig


def likely_mistakes(config: ServeConfig) -> Iterator[str]:
    """What can be known without a tailnet. `config` still has its placeholders."""
    for key in sorted(config.document.keys() - TOP.names):
        yield f"{shown(key)} is not a field that we know, so tailscaled may ignore it. Check its spelling."
    for _, scope in config.scopes():
        for host in scope.get("Web", {}):
            if "$" in host.replace(PLACEHOLDER, ""):
                yield f"the host {shown(host)} cannot match any request: only {PLACEHOLDER} is filled in. Use that."
            elif ":" not in host:
                yield f"the host {shown(host)} cannot match any request without a port. Add one, such as :443."
    for served, backend in config.proxies():
        scheme, found, _ = backend.partition("://")
        if found and scheme.lower() not in ("http", "https", "https+insecure", "tcp", "unix"):
            fix = "https+insecure://" if "insecure" in scheme else "http://, https:// or https+insecure://"
            yield f"the proxy for {shown(served)} has the unknown scheme {shown(scheme)}. Write {fix}"
