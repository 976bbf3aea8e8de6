"""The sources of a serve config: a file, or JSON in the variable itself."""

from containerboot.base.documents import parse_document
from containerboot.base.errors import Fatal, Refused, shown
from containerboot.base.mounted import Condition, Loaded, MountedFile
from containerboot.serve.get_config import from_get_config
from containerboot.serve.model import TOP, ServeConfig, from_document
from containerboot.settings.model import Settings

SETTING = "TS_SERVE_CONFIG"


def serve_file(settings: Settings) -> MountedFile[ServeConfig]:
    """Return the file of TS_SERVE_CONFIG. If it is emptied or removed the last config stays; `{}` serves nothing."""
    return MountedFile(SETTING, settings.serve_config, lambda raw, _: parse_serve(raw))


def inline_serve(settings: Settings) -> Loaded[ServeConfig]:
    try:
        return Loaded(Condition.GOOD, parse_serve(settings.serve_config.encode()))
    except Refused as error:
        raise Fatal(f"{SETTING} holds JSON that cannot be used: {error}. Correct it, or give a file's path.") from None


def parse_serve(raw: bytes) -> ServeConfig | None:
    """Parse a user's serve config, in either format. Return None for a blank file, which is not the same as `{}`."""
    value = parse_document(raw)
    if value is None:
        return None
    config = from_document(value)
    document = config.document
    has_version = any(key.lower() == "version" for key in document) and document.keys() & TOP.names <= {"Services"}
    has_endpoints = any(key.lower() == "endpoints" for _, scope in config.scopes() for key in scope)
    if has_endpoints or (has_version and not any(config.services.values())):
        return ServeConfig(*from_get_config(document))
    if document and TOP.names.isdisjoint(document):
        raise Refused(f"it has none of TCP, Web and Services, only {shown(list(document))}, so it would serve nothing")
    return config
