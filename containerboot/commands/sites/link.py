"""One link of a site's chain."""

from msgspec import Struct

NOT_CHECKED = "not checked"


class Link(Struct, frozen=True):
    link: str
    result: str  # OK, WARN, FAIL or NOT_CHECKED.
    object: str  # By its Kubernetes name.
    detail: str  # Whole sentences. For a warning or a failure: the cause, then the fix.
    needs: str = ""  # The permission for lack of which it is not checked.
