"""The sources of a serve config: a file, or JSON in the variable itself."""

from containerboot.base.errors import Fatal, Refused
from containerboot.base.mounted import Condition, Loaded, MountedFile
from containerboot.serve.model import ServeConfig, parse_serve
from containerboot.settings.model import Settings

SETTING = "TS_SERVE_CONFIG"


def serve_file(settings: Settings) -> MountedFile[ServeConfig]:
    """One that is emptied or removed leaves the last config in force. `{}` serves nothing."""
    return MountedFile(SETTING, settings.serve_config, lambda raw, _: parse_serve(raw))


def inline_serve(settings: Settings) -> Loaded[ServeConfig]:
    try:
        return Loaded(Condition.GOOD, parse_serve(settings.serve_config.encode()))
    except Refused as error:
        raise Fatal(f"{SETTING} holds JSON that cannot be used: {error}. Correct it, or give a file's path.") from None
