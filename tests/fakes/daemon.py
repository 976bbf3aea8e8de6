"""One life of the stand-in tailscaled: its login, prefs and stored state. localapi.py and cli.py are its fronts."""

import json
import re
import threading
import time
from contextlib import suppress

from tests.fakes import wire
from tests.fakes.tailnet import LOGIN_URL

DEFAULT_PREFS = {
    "ControlURL": "",
    "RouteAll": False,
    "ExitNodeID": "",
    "ExitNodeIP": "",
    "ExitNodeAllowLANAccess": False,
    "CorpDNS": True,
    "RunSSH": False,
    "WantRunning": False,
    "LoggedOut": True,
    "ShieldsUp": False,
    "AdvertiseTags": None,
    "Hostname": "",
    "AdvertiseRoutes": None,
    "AdvertiseServices": None,
    "NoSNAT": False,
    "NetfilterMode": 2,
    "NotepadURLs": False,
    "AutoUpdate": {"Check": True, "Apply": None},
}
PROFILE = "profile-a1b2"
_SERVE_KEY = "_serve_a1b2"
_CONFIG_PREFS = {
    "serverurl": "ControlURL",
    "hostname": "Hostname",
    "acceptdns": "CorpDNS",
    "acceptroutes": "RouteAll",
    "advertiseroutes": "AdvertiseRoutes",
    "advertiseservices": "AdvertiseServices",
    "shieldsup": "ShieldsUp",
}
_RETRY_SECONDS = 0.2


def parse_config(text):
    """The fields of a config file, by lower-case name. Raises ValueError where tailscaled refuses it."""
    plain = re.sub(r",(\s*[]}])", r"\1", re.sub(r"^\s*//.*\n", "", text, flags=re.MULTILINE))
    fields = {name.lower(): value for name, value in json.loads(plain).items()}
    if unknown := fields.keys() - {"version", "locked", "authkey", *_CONFIG_PREFS}:
        raise ValueError(f'json: unknown field "{min(unknown)}"')
    if fields.get("version") != "alpha0":
        raise ValueError('unsupported "version" value')
    return fields


class Daemon:
    """Hold `lock` for any call. A test that holds it sees what a slow write of state does."""

    def __init__(self, version, tailnet, store, read_config=None):
        self.version, self.tailnet, self._store, self._read_config = version, tailnet, store, read_config
        self.lock = threading.RLock()
        self.state, self.map, self.warnings, self.auth_url = "NoState", None, {}, ""
        self.prefs, self.serve_config, self.stable_id = dict(DEFAULT_PREFS), None, ""
        self.is_locked, self.is_connected = False, True
        self.last_error, self.watches = "", []
        self.serve_history = []  # Each config that was in force, in order.
        self.certificates = set()
        self.failing_writes = 0  # How many of the next writes of its login are lost.
        self.failures_seen = 0  # Attempts to log in that failed while someone watched the bus.
        self._login, self._next_attempt = None, 0.0
        config = parse_config(read_config()) if read_config else None
        self._load_state()
        if config:
            self._use_config(config)
            if key := config.get("authkey"):
                self.log_in(key)

    def _load_state(self):
        try:
            stored = self._store.read()
        except OSError as error:
            self.warnings["state-store-health"] = f"State store failed to initialize: {error}"
            self._store = None
            return
        self._write({} if "_machinekey" in stored else {"_machinekey": "privkey:" + "0" * 64})
        if profile := stored.get(stored.get("_current-profile")):
            self.prefs = json.loads(profile)
            self.stable_id = self.prefs.pop("Config")["NodeID"]
            self.serve_config = json.loads(stored.get(_SERVE_KEY, "null"))

    def _write(self, fields):
        if self._store and fields:
            self._store.write(fields)

    def _save_profile(self):
        if self.stable_id and self.failing_writes:
            self.failing_writes -= 1
        elif self.stable_id:
            profiles = {"a1b2": {"ID": "a1b2", "Key": PROFILE, "NodeID": self.stable_id}}
            profile = json.dumps(self.prefs | {"Config": {"NodeID": self.stable_id}})
            with suppress(OSError):  # The real one does not try again either.
                self._write({PROFILE: profile})
                self._write({"_profiles": json.dumps(profiles), "_current-profile": PROFILE})

    def publish(self, message):
        for watch in self.watches:
            watch.send(message)

    def end_watches(self):
        while self.watches:
            self.watches.pop().end()

    def _enter(self, state):
        if state != self.state:
            self.state = state
            self.publish({"State": wire.STATES.index(state)})

    def _warn(self, code, text):
        if self.warnings.get(code, "") != text:
            self.warnings = {name: said for name, said in (self.warnings | {code: text}).items() if said}
            self.publish({"Health": wire.health(self)})

    def edit_prefs(self, changes, *, always_store=False):
        after = self.prefs | {name: None if value == [] else value for name, value in changes.items()}
        if after != self.prefs or always_store:
            self.prefs = after
            self._save_profile()
            self.publish({"Prefs": after})

    def _use_config(self, config):
        self.is_locked = config.get("locked", True) not in (False, "false")
        named = {pref: config[name] for name, pref in _CONFIG_PREFS.items() if name in config}
        self.edit_prefs({"WantRunning": True, "AdvertiseServices": None, **named}, always_store=True)

    def reload_config(self):
        """False if it has no config file."""
        if self._read_config:
            self._use_config(parse_config(self._read_config()))
        return bool(self._read_config)

    def set_serve_config(self, config):
        self._write({_SERVE_KEY: json.dumps(config)})
        self.serve_config = config
        self.serve_history.append(config)

    def log_in(self, auth_key, *, again=False):
        """Begin a login, unless the saved one works. With no key, a person must finish it."""
        device = self.tailnet.find(self.stable_id)
        self.last_error, self._next_attempt, self.is_connected = "", 0.0, True
        self._login = auth_key if again or not device or device.expired else None

    def log_out(self):
        """As `tailscale logout` does: the profile goes too."""
        self._write({PROFILE: None, "_profiles": "{}", "_current-profile": ""})
        self.stable_id, self.map, self.serve_config = "", None, None
        self.edit_prefs(DEFAULT_PREFS)
        self._enter("NeedsLogin")

    @property
    def is_online(self):
        return self.is_connected and self.tailnet.is_reachable and not self.tailnet.find(self.stable_id).deleted

    def step(self):
        """Catch up with the control server."""
        if self._login is not None and self.is_connected and time.monotonic() >= self._next_attempt:
            self._next_attempt = time.monotonic() + _RETRY_SECONDS
            self._register()
            self.failures_seen += self._login is not None and bool(self.watches)
        if self._login is not None:
            return
        if device := self.tailnet.find(self.stable_id):
            self._follow(device)
        else:
            self._enter("NeedsLogin")

    def _refuse(self, words):
        self.last_error = words
        self._warn("login-state", f"You are logged out. The last login error was: {words}")
        self.publish({"ErrMessage": words})

    def _register(self):
        tailnet = self.tailnet
        if not tailnet.is_reachable:
            self._warn("login-state", "You are logged out. The last login error was: fetch control key: refused")
        elif tailnet.is_rate_limiting:
            self._refuse("node registration rate limited; will retry after 1s")
        elif self._login and self._login not in tailnet.keys:
            self._refuse("invalid authkey")
        elif not self._login and not tailnet.person_has_logged_in:
            self.auth_url = LOGIN_URL
            self._enter("NeedsLogin")
        else:
            known = tailnet.find(self.stable_id)
            device = known if known and not known.deleted else tailnet.register(self.prefs["Hostname"] or "node")
            device.expired = False
            self.stable_id, self._login, self.auth_url, self.last_error = device.id, None, "", ""
            self._warn("login-state", "")
            self._warn("node-removed", "")
            self.edit_prefs({"LoggedOut": False}, always_store=True)

    def _follow(self, device):
        if device.deleted and self.version == wire.STRICT:
            self._warn("node-removed", "This node was removed from the tailnet.")
            self._enter("NeedsLogin")
            return
        if self.is_online:
            device.name = self.prefs["Hostname"] or device.name
            before, self.map = self.map, wire.Map.of(self.tailnet, device)
            for watch in self.watches if before != self.map else ():
                watch.send_map(before, self.map)
        if not self.prefs["WantRunning"]:
            self._enter("Stopped")
        elif self.map and self.map.own.expired:
            self._enter("NeedsLogin")
        elif self.map and not self.map.own.approved:
            self._enter("NeedsMachineAuth")
        elif self.map and self.state != "Running":
            self._enter("Starting")
            self._enter("Running")
