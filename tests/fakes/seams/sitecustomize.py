"""Every seam of the quick tests. Python runs this first in the entrypoint and in its children, by PYTHONPATH.

The machine is replaced where Python meets the system, so the product needs no hook and can be rearranged freely.
Whatever gets past that is stopped by `_guard`, and fails the test. Only timers are named: see TIMERS.
"""

import _socket
import builtins
import errno
import fcntl
import io
import os
import sys

# A test names those that it would have to wait for. Each target is looked up before the entrypoint starts.
TIMERS = {
    "firewall audit": {
        "containerboot.forward.tables:AUDIT_SECONDS": 0.2,
        "containerboot.forward.tables:_FRESH_SECONDS": 0.05,
        "containerboot.forward.daemon_audit:SECOND_LOOK_SECONDS": 0.1,
        "containerboot.features.obstacles:FIRST_LOOK_SECONDS": 0.1,
    },
    "repair": {"containerboot.run.supervisor:SHORTEST_REPAIR_SECONDS": 0},
    "state audit": {"containerboot.features.state:AUDIT_SECONDS": 0.2},
    "firewall patience": {"containerboot.features.forwarding:FirewallApplier.patience_seconds": 0.3},
    "secret audit": {"containerboot.features.state_secret:AUDIT_SECONDS": 0.2},
    "events": {"containerboot.kube.publish:EVENT_AFTER_SECONDS": 0.1, "containerboot.kube.publish:PASS_SECONDS": 0.1},
    "notices": {
        "containerboot.run.notices:PASS_SECONDS": 0.1,
        "containerboot.run.notices:APPROVAL_SECONDS": 0,
        "containerboot.kube.publish:PASS_SECONDS": 0.1,
    },
    "kill switch": {
        "containerboot.features.kill_switch.feature:KillSwitchApplier.audit_seconds": 0.2,
        "containerboot.tailscale.exit_node:RECHECK_SECONDS": 0.1,
    },
    "watch": {
        "containerboot.kube.feed:DENIED_SECONDS": 1,
        "containerboot.kube.feed:POLL_SECONDS": 0.5,
        "containerboot.features.watch.file:CONFIRM_SECONDS": 1,
    },
    "lag": {
        "containerboot.features.watch.file:LAG_SECONDS": 2,
        "containerboot.features.config_file.feature:UNSERVED_SECONDS": 1,
    },
    "quick failover": {
        "containerboot.features.failover.reach:ROUND_SECONDS": 0.1,
        "containerboot.features.failover.feature:SHORTEST_REST_SECONDS": 0.05,
        "containerboot.features.failover.feature:BUSY_REST_SECONDS": 0.1,
        "containerboot.features.failover.plan:FIRST_HOLD_SECONDS": 0.3,
        "containerboot.features.failover.plan:WRITE_SECONDS": 0.1,
    },
    "failover": {
        "containerboot.features.failover.reach:ROUND_SECONDS": 1,
        "containerboot.features.failover.feature:SHORTEST_REST_SECONDS": 0.1,
        "containerboot.features.failover.feature:BUSY_REST_SECONDS": 0.5,
        "containerboot.features.failover.plan:FIRST_HOLD_SECONDS": 4,
        "containerboot.features.failover.plan:WRITE_SECONDS": 1,
        "containerboot.features.failover.plan:RENEW_SECONDS": 3,
        "containerboot.features.failover.plan:LEASE_SECONDS": 18,
        "containerboot.kube.feed:DENIED_SECONDS": 1,
    },
    "summary": {"containerboot.kube.publish:SUMMARY_AFTER_SECONDS": 0},
    "permissions": {
        "containerboot.kube.secret:PERMISSION_SECONDS": 0.1,
        "containerboot.kube.publish:REFUSED_SECONDS": 0.3,
    },
    "probes": {
        "containerboot.features.backends:APP_START_SECONDS": 0.1,
        "containerboot.features.backends:PROBE_SECONDS": 0.1,
        "containerboot.serve.probe:SECOND_LOOK_SECONDS": 0.1,
    },
    "reissue": {
        "containerboot.features.state_secret:REISSUE_SECONDS": 0.5,
        "containerboot.run.shutdown:LOGIN_IN_FLIGHT_SECONDS": 0.2,
    },
    "person": {"containerboot.run.boot:POLL_SECONDS": 0.1},
    "watchdog": {
        "containerboot.tailscale.watchdog:POLL_SECONDS": 0.1,
        "containerboot.tailscale.watchdog:RECHECK_SECONDS": 0.05,
    },
    "silence": {"containerboot.tailscale.watchdog:ANSWER_SECONDS": 0.3},
    "certificate check": {"containerboot.features.certificates.check:RECHECK_SECONDS": 0.1},
    "no certificate check": {"containerboot.features.certificates.check:RECHECK_SECONDS": 1000},
    "dns": {"containerboot.features.external_name:REFRESH_SECONDS": 0.1},
    "hook": {
        "containerboot.features.proxy_group:ROUND_SECONDS": 0.05,
        "containerboot.features.proxy_group:SETTLE_SECONDS": 0.05,
    },
    "shutdown": {
        "containerboot.run.shutdown:DOCKER_LIMITS": (2, 2.5),
        "containerboot.run.shutdown:KUBERNETES_LIMITS": (2, 2.5),
    },
    "crash limit": {"containerboot.run.supervisor:CRASH_LIMIT": 3},
    # These suit the lab's real parts, which are slower. See tests/support/hurry.py.
    "lab firewall audit": {"containerboot.forward.tables:AUDIT_SECONDS": 1},
    "lab lacks": {"containerboot.run.health:PASS_SECONDS": 0.5, "containerboot.run.health:LASTING_SECONDS": 1},
    "lab state audit": {"containerboot.features.state:AUDIT_SECONDS": 1},
    "lab watchdog": {"containerboot.tailscale.watchdog:POLL_SECONDS": 0.5},
    "lab membership": {
        "containerboot.tailscale.membership:LOOK_SECONDS": 0.25,
        "containerboot.tailscale.membership:SECONDS_BETWEEN_QUESTIONS": 2.5,
        "containerboot.tailscale.membership:PING_SECONDS": 2,
    },
    "lab short listening": {"containerboot.tailscale.membership:LISTEN_SECONDS": 3},
    "lab names": {
        "containerboot.features.external_name:REFRESH_SECONDS": 0.5,
        "containerboot.features.serve_rules.targets:FOLLOW_SECONDS": 0.3,
    },
    "lab own routes": {"containerboot.features.own_routes.feature:AUDIT_SECONDS": 1},
    "lab closed ports": {"containerboot.features.closed_ports:AUDIT_SECONDS": 1},
    "lab uplink": {
        "containerboot.features.uplink:LOOK_SECONDS": 0.5,
        "containerboot.features.uplink:SECOND_LOOK_SECONDS": 2,
    },
    "lab certificate turns": {
        "containerboot.features.certificates.refresh:SHORTEST_WAIT_SECONDS": 1,
        "containerboot.features.certificates.refresh:POLL_SECONDS": 1,
        "containerboot.features.certificates.refresh:TURN_SECONDS": 4,
        "containerboot.features.certificates.refresh:TURNS": 2,
    },
    "lab boot timeout": {"containerboot.run.boot:DEFAULT_BOOT_SECONDS": 5},
    "lab deadlock": {
        "containerboot.tailscale.watchdog:ANSWER_SECONDS": 1,
        "containerboot.tailscale.watchdog:DEADLOCK_SECONDS": 10,
        "containerboot.tailscale.watchdog:POLL_SECONDS": 0.5,
    },
    "lab listening": {"containerboot.tailscale.watchdog:LISTEN_SECONDS": 6},
    "lab certificates": {"containerboot.features.certificates.schedule:POLL_SECONDS": 2},
    "lab notices": {
        "containerboot.run.notices:PASS_SECONDS": 0.5,
        "containerboot.run.notices:APPROVAL_SECONDS": 0.5,
        "containerboot.run.notices:WARNING_SECONDS": 2,
        "containerboot.run.notices:ROUTERS_SECONDS": 1,
        "containerboot.serve.probe:CACHE_SECONDS": 0.5,
    },
    "lab events": {
        "containerboot.serve.probe:RECHECK_SECONDS": 1,
        "containerboot.kube.publish:RENEW_SECONDS": 3,
        "containerboot.kube.publish:PASS_SECONDS": 0.5,
    },
    "limits": {
        "containerboot.features.capacity.feature:LOOK_SECONDS": 0.3,
        "containerboot.features.capacity.feature:LASTING_SECONDS": 3,
    },
    "lab visits": {
        "containerboot.features.visits.feature:LOOK_SECONDS": 1.5,
        "containerboot.features.visits.plan:QUIET_LOOKS": 12,  # tailscaled's limit on its log keeps its own time.
        "containerboot.features.egress_targets:LOOK_SECONDS": 1,
        "containerboot.features.egress_targets:PEERS_SECONDS": 1,
    },
    "lab relay": {"containerboot.features.relay:LOOK_SECONDS": 2},
    "lab restored notice": {"containerboot.run.notices:RESTORED_SECONDS": 3},
    "no poll beside inotify": {"containerboot.base.watch:HINTED_POLL_SECONDS": 10_000},
}
# These lead into the directory of tests/fakes/kernel.py.
MOVED = (
    "/dev/net",
    "/dev/shm",
    "/dev/termination-log",
    "/etc/resolv.conf",
    "/etc/resolv.pre-tailscale-backup.conf",
    "/proc/net/ip6_tables_names",
    "/proc/net/ip_tables_names",
    "/proc/net/ipv6_route",
    "/proc/self/mounts",
    "/proc/self/status",
    "/proc/sys",
    "/run",
    "/sys/class/net",
    "/var/lib/tailscale",
    "/var/run",
)
_PREFIXES = tuple(f"{path}/" for path in MOVED)
_LINKS = ("lo", "eth0", "tailscale0", "cb-closed")
_TUNSETIFF, _TUNSETPERSIST = 0x400454CA, 0x400454CB
_SIOCGIFADDR = 0x8915
_NEW_RULE, _DEL_RULE, _GET_RULE = 32, 33, 34
ROOT = os.environ.get("QUICK_TEST_ROOT")


def _is_moved(path):
    # The checkout or the sandbox itself may be under /run.
    return f"{path}/".startswith(_PREFIXES) and not path.startswith((os.path.dirname(ROOT), *filter(None, sys.path)))


def _moved(path):
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    return ROOT + text.replace("/var/run", "/run", 1) if _is_moved(text) else path


def _is_read_only(path):
    """Root may write to any file, so a sysctl's mode is checked here."""
    is_sysctl = isinstance(path, str) and path.startswith("/proc/sys/")
    return is_sysctl and os.path.exists(path) and not os.stat(path).st_mode & 0o200


def _move_paths():
    def moving(real, position=0):
        def call(*args, **options):
            return real(*(_moved(arg) if i == position else arg for i, arg in enumerate(args)), **options)

        return call

    for name in ("access", "chmod", "listdir", "lstat", "mkdir", "open", "readlink", "scandir", "stat", "unlink"):
        real = getattr(os, name)
        setattr(os, name, moving(real))
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if real in able:
                able.add(getattr(os, name))
    os.symlink = moving(os.symlink, 1)
    os.mknod = lambda path, mode, device: os.symlink(os.devnull, path)
    access, open_ = os.access, moving(io.open)

    def checked_open(file, mode="r", *args, **options):
        if "w" in mode and _is_read_only(file):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_(file, mode, *args, **options)

    builtins.open = io.open = checked_open
    os.access = lambda path, mode, **more: access(path, mode, **more) and not (mode & os.W_OK and _is_read_only(path))


def _replace_network():
    """Before `socket` is imported, which takes these from `_socket`."""
    look_up, control = _socket.getaddrinfo, fcntl.ioctl

    def getaddrinfo(host, port, family=0, kind=0, proto=0, flags=0):
        import json

        with open(f"{ROOT}/hosts.json") as hosts:
            listed = json.load(hosts).get(host and os.fsdecode(host), [host])
        if listed is None:
            raise _socket.gaierror(_socket.EAI_AGAIN, "Temporary failure in name resolution")
        numeric = flags | _socket.AI_NUMERICHOST
        return [answer for each in listed for answer in look_up(each, port, family, kind, proto, numeric)]

    def if_nametoindex(name):
        if not os.path.exists(f"/sys/class/net/{name}"):
            raise OSError(errno.ENODEV, "no interface with this name")
        return _LINKS.index(name)

    def ioctl(file, request, *arguments):
        if request == _TUNSETIFF:
            link = os.fsdecode(arguments[0][:16]).rstrip("\0")
            for directory in ("/sys/class/net", "/proc/sys/net/ipv4/conf"):
                os.makedirs(f"{directory}/{link}", exist_ok=True)
        if request in (_TUNSETIFF, _TUNSETPERSIST):
            return 0
        if request != _SIOCGIFADDR:
            return control(file, request, *arguments)
        link = os.fsdecode(arguments[0]).rstrip("\0")
        if not os.path.exists(f"/sys/class/net/{link}"):
            raise OSError(errno.ENODEV, os.strerror(errno.ENODEV))
        if os.path.exists(f"/sys/class/net/{link}/bare"):
            raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))
        return arguments[0]

    class Socket(_socket.socket):
        """One that listens for changes of routes hears nothing, and an abstract name is a file under /run."""

        __slots__ = ()

        def __init__(self, family=_socket.AF_INET, kind=_socket.SOCK_STREAM, proto=0, fileno=None):
            if family == _socket.AF_NETLINK and kind == _socket.SOCK_RAW | _socket.SOCK_NONBLOCK:
                family, kind = _socket.AF_UNIX, _socket.SOCK_DGRAM | _socket.SOCK_NONBLOCK
            super().__init__(family, kind, proto, fileno)

        def bind(self, address):
            if self.family == _socket.AF_UNIX and isinstance(address, tuple):
                return
            if isinstance(address, str) and address.startswith("\0"):
                address = f"{ROOT}/run/{address[1:]}"
                if os.path.exists(address):
                    os.unlink(address)
            super().bind(address)

    _socket.socket, _socket.getaddrinfo, fcntl.ioctl = Socket, getaddrinfo, ioctl
    _socket.if_nametoindex, _socket.if_indextoname = if_nametoindex, _LINKS.__getitem__
    sys.modules["iptc"] = None  # It would read the machine's own tables.
    import pyroute2  # noqa: F401  The stand-in beside this file, whose one module is also each of its submodules.


def _escape(what):
    with open(f"{ROOT}/escapes", "a") as escapes:
        escapes.write(f"{what}, which no seam covers: see {__file__}\n")
    raise PermissionError(errno.EACCES, f"a quick test stopped this: {what}")


def _check_program(program, argv, env):
    env = os.environ if env is None else env
    if os.fsdecode(program) == sys.executable:
        if env.get("PYTHONPATH") != os.environ["PYTHONPATH"] or "QUICK_TEST_ROOT" not in env or argv[1] in ("-I", "-S"):
            _escape(f"{argv} would start without the seams")
    elif os.path.dirname(os.fsdecode(program)) not in ("", os.environ["PATH"]) or env.get("PATH") != os.environ["PATH"]:
        _escape(f"{argv} is not among the stand-in programs")


def _guard(event, args):
    if event in ("open", "os.mkdir", "os.remove", "os.chmod", "os.rename", "os.symlink"):
        for path in args[event == "os.symlink" : 2]:
            if isinstance(path, str | bytes) and _is_moved(os.fsdecode(path)):
                _escape(f"{event} of {path}")
    elif event == "socket.__new__" and args[1] in (_socket.AF_NETLINK, _socket.AF_PACKET):
        raise OSError(errno.EAFNOSUPPORT, "the stand-in kernel has no such sockets")
    elif event in ("socket.bind", "socket.connect"):
        address = args[1] if isinstance(args[1], str) else args[1][0]
        if address.startswith(("127.", "::1", os.path.dirname(ROOT))):
            return
        # A question about addresses or routes, or a probe of a ClusterIP.
        if args[0].type == _socket.SOCK_DGRAM or address.startswith("10.43."):
            raise OSError(errno.ENETUNREACH, "the stand-in kernel has only loopback")
        _escape(f"{event} to {args[1]}")
    elif event == "subprocess.Popen":
        _check_program(args[0], args[1], args[3])
    elif event in ("os.posix_spawn", "os.exec"):
        _check_program(*args)


def _move_trusted_certificates(ssl):
    """OpenSSL opens the service account's file by itself."""
    load = ssl.SSLContext.load_verify_locations
    ssl.SSLContext.load_verify_locations = lambda self, cafile=None, *more, **options: load(
        self, _moved(cafile), *more, **options
    )


def _replace_flow_table(module):
    """The kernel's flows are in a file, which the stand-in for pyroute2 changes."""
    import pyroute2

    def list_flows(protocol, which=None, **ends):
        return [module.Flow(*each, answered=True) for each in pyroute2.read_flows() if protocol == "udp"]

    module.list_flows = list_flows


def _replace_netlink(module):
    """The kill switch's routing rules are kept in a file, as it has worded them. Its other changes do nothing."""
    import json

    path, real = "/run/kill-switch-rules.json", module.exchange

    def exchange(protocol, request, flags, body):
        if protocol != module.ROUTING:
            return real(protocol, request, flags, body)
        rules = []
        if os.path.exists(path):
            with open(path) as file:
                rules = json.load(file)
        if request in (_NEW_RULE, _DEL_RULE):
            with open(path, "w") as file:
                json.dump([each for each in rules if each != body.hex()] + [body.hex()] * (request == _NEW_RULE), file)
        return map(bytes.fromhex, rules if request == _GET_RULE else [])

    module.exchange = exchange


def _timer_setter(dotted, value):
    owner, _, attribute = dotted.rpartition(".")
    return lambda module: setattr(getattr(module, owner) if owner else module, attribute, value)


class _AfterImport:
    """Changes a module as soon as it has been imported, so that lazy imports stay lazy."""

    def __init__(self, timers):
        self._changes = {
            "ssl": [_move_trusted_certificates],
            "containerboot.forward.flow_table": [_replace_flow_table],
            "containerboot.forward.netlink": [_replace_netlink],
        }
        for target, value in (pair for name in timers for pair in TIMERS[name].items()):
            module, _, dotted = target.partition(":")
            self._changes.setdefault(module, []).append(_timer_setter(dotted, value))

    def find_spec(self, name, path, target=None):
        if name not in self._changes:
            return None
        spec = next(filter(None, (each.find_spec(name, path) for each in sys.meta_path if each is not self)))
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            for change in self._changes[name]:
                change(module)

        spec.loader.exec_module = exec_module
        return spec


if ROOT and __name__ == "sitecustomize":
    try:
        import marked_code

        if marked_code.VARIABLE in os.environ:
            marked_code.install(os.environ[marked_code.VARIABLE])
        _move_paths()
        _replace_network()
        sys.meta_path.insert(0, _AfterImport(filter(None, os.environ.get("QUICK_TEST_TIMERS", "").split(","))))
        sys.addaudithook(_guard)
    except Exception as error:  # Python would only print it, and then run the entrypoint on the real machine.
        os.write(2, f"The quick tests' seams cannot be applied: {error!r}\n".encode())
        os._exit(70)
