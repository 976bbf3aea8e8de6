"""Bounds on input, all well above real use. docs/settings.md lists them."""

KIB = 1024
MIB = 1024 * KIB

FILE_BYTES = 8 * MIB
NESTING_LEVELS = 64
CREDENTIAL_BYTES = 64 * KIB
NAMED_MISTAKES = 20

REQUEST_HEAD_BYTES = 16 * KIB
REQUEST_BODY_BYTES = 1 * MIB
REQUEST_SECONDS = 10
OPEN_CONNECTIONS = 256
SLOW_REQUESTS = 32
REPLY_BYTES = 64 * MIB

# The API server's own limit on a Secret's data, and how much of it we leave for tailscaled to grow into.
SECRET_BYTES = 1 * MIB
SECRET_HEADROOM_BYTES = 32 * KIB
