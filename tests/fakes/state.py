"""Where the stand-in tailscaled keeps its state. A store that cannot be reached raises OSError."""

import base64
import json
from pathlib import Path


class InMemory:
    def __init__(self):
        self._fields = {}

    def read(self):
        return dict(self._fields)

    def write(self, fields):
        """None removes a key."""
        self._fields = {key: value for key, value in (self._fields | fields).items() if value is not None}


class InDirectory:
    def __init__(self, directory):
        self._path = Path(directory) / "tailscaled.state"
        self._path.parent.mkdir(parents=True, exist_ok=True)

    def read(self):
        stored = json.loads(self._path.read_text()) if self._path.exists() else {}
        return {key: base64.b64decode(text).decode() for key, text in stored.items()}

    def write(self, fields):
        after = self.read() | fields
        encoded = {key: base64.b64encode(text.encode()).decode() for key, text in after.items() if text is not None}
        self._path.with_suffix(".new").write_text(json.dumps(encoded))
        self._path.with_suffix(".new").replace(self._path)


class InSecret:
    def __init__(self, api_server):
        self._api_server = api_server

    def _secret(self):
        if self._api_server.outage:
            raise ConnectionError("the API server cannot be reached")
        return self._api_server.secret

    def read(self):
        return self._secret().read()

    def write(self, fields):
        self._secret().patch({key.replace("/", "_"): value for key, value in fields.items()})
