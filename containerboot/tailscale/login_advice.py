"""The fix for a login that failed. What was seen decides, and general advice is for when nothing was."""

import re

from containerboot.tailscale.saved_login import TAILSCALES_SERVER, without_login

_TAGS = r"\btags?\b.*(invalid|not permitted|not allowed|not valid)"
_CREDENTIAL = r"oauth2|token|Status: 40[13]|with status 40[13]"


def fix_for_refusal(error: str, sources: str, *, is_the_servers: bool) -> str:
    """`sources` names the settings that gave a credential, if any did."""
    key = f"that {sources} is valid, unused and not expired" if sources else ""
    if re.search(_TAGS, error):
        owner = f"{sources} may not use" if sources else "The control server does not allow"
        return f"{owner} the tags of --advertise-tags in TS_EXTRA_ARGS. Correct or remove those, or allow them there"
    if is_the_servers:  # So the flags were sound.
        return f"Check {key}" if key else "Set TS_AUTHKEY to a key of this tailnet"
    if sources and re.search(_CREDENTIAL, error):
        return f"Check that {sources} is valid, and may make auth keys"
    return f"Check TS_EXTRA_ARGS, TS_ROUTES and TS_HOSTNAME{key and f', and {key}'}"


def why_server_fails(url: str, error: str) -> str:
    """Return the cause and the fix, with no full stop at the end."""
    cause = re.sub(r'^.*?(fetch control key: |login error was: )+(Get "\S+": )?', "", error)[:300].rstrip(". ")
    if re.search("unknown authority|self.signed|local issuer", cause):
        fix = "It has a CA of its own: mount that CA's certificate, and name the file in SSL_CERT_FILE"
    elif re.search("x509|certificate", cause):
        fix = "Correct its certificate, this machine's clock, or the name in its URL"
    else:
        fix = "Check that it runs, its URL, and this container's network"
    return f"the login server {without_login(url) or TAILSCALES_SERVER} cannot be reached: {cause}. {fix}"
