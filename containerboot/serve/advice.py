"""The fix for an error on the way to a backend, where we know one."""

import re

from containerboot.tailscale.failed_visits import NO_CERTIFICATE

# Each by whether the operator writes the config.
TO_SPEAK_TLS = {
    False: "write https+insecure:// for it",
    True: "name its Service's port https, and have the Ingress refer to the port by that name",
}
_TO_SPEAK_HTTP = {
    False: "Write http:// for it",
    True: "The operator takes port 443, or a port named https, for TLS: use another",
}
WANTS_TLS = "to an HTTPS server|to HTTPS port|SSL-enabled"  # As Go, nginx and Apache answer plain HTTP.
# The first that matches counts.
_FIXES = (
    ("assign requested address|too many open files", "This proxy has run out of ports or files, and not the backend."),
    (
        f"{NO_CERTIFICATE}: getting TLS Secret",
        "A group's replica 0 reads it from the API server at each handshake. Check that server and its flow control.",
    ),
    (NO_CERTIFICATE, "The backend was not asked. Check the way to the CA, and that the tailnet has HTTPS on."),
    ("no rules matched|due to acl", "Allow these visitors to reach that address and port in the tailnet's policy."),
    ("due to shields", "Turn --shields-up off on that peer."),
    ("refused", "Nothing listens there. Start the backend, or correct its port."),
    ("no such host|lookup ", "Its name does not resolve. Start the backend, or correct the name."),
    ("no such file", "Start the backend, and mount its socket into this container."),
    ("no route to|unreachable", "Nothing has that address. Start the backend, or correct its address."),
    ("context canceled", "It took the request, and the visitor gave up waiting for an answer. Read the backend's log."),
    ("x509: ", "The backend has a certificate of its own. Write https+insecure:// for it."),
    ("look like a TLS handshake|wrong.version.number|record.layer", "The backend speaks plain HTTP. {speak_http}."),
    (rf"\\x15\\x03|{WANTS_TLS}", "The backend speaks TLS, so {speak_tls}."),
    ("malformed HTTP", "The backend does not speak HTTP on that port. Correct the port."),
    ("no answer|timeout|timed out", "Check that it runs, and that no network policy or firewall drops the packets."),
    ("EOF|reset by peer|server closed", "It hangs up with no answer. If it speaks TLS, {speak_tls}; or read its log."),
)


def fix_for(error: str, *, is_operators: bool) -> str:
    """Return whole sentences, or nothing for an error that we do not know."""
    fix = next((fix for pattern, fix in _FIXES if re.search(pattern, error, re.IGNORECASE)), "")
    return fix.format(speak_tls=TO_SPEAK_TLS[is_operators], speak_http=_TO_SPEAK_HTTP[is_operators])
