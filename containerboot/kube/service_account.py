"""What is needed of Kubernetes before the event loop is loaded."""

from contextlib import suppress

from containerboot.base.addresses import Endpoint
from containerboot.base.errors import Fatal, Refused
from containerboot.base.files import read_file
from containerboot.base.host import SERVICE_ACCOUNT


def read_namespace() -> str:
    try:
        with open(f"{SERVICE_ACCOUNT}/namespace", errors="replace") as file:
            return file.read().strip()
    except OSError as error:
        raise Fatal(
            f"TS_KUBE_SECRET needs {SERVICE_ACCOUNT}/namespace: {error.strerror}. Set automountServiceAccountToken"
            " to true, or set TS_KUBE_SECRET to an empty value and use TS_STATE_DIR."
        ) from None


def environ_for(server: Endpoint) -> dict[str, str]:
    """Return the variables that send tailscaled to this address. It adds no brackets to an IPv6 host itself."""
    return {
        "TS_KUBERNETES_READ_API_SERVER_ADDRESS_FROM_ENV": "true",
        "KUBERNETES_SERVICE_HOST": f"[{server.host}]" if ":" in server.host else server.host,
        "KUBERNETES_SERVICE_PORT_HTTPS": str(server.port),
    }


def check_token_for_daemon() -> None:
    """Raise Fatal if the token's file holds a line break. We strip it, but tailscaled puts it in a header."""
    path = f"{SERVICE_ACCOUNT}/token"
    with suppress(Refused):
        if not (read_file(path) or b"").decode("latin-1").isprintable():
            raise Fatal(
                f"tailscaled cannot open TS_KUBE_SECRET, since {path} holds a line break. Write the token without"
                " one, as with printf %s."
            )
