"""`fleet`. tests/product/test_operator.py runs it under the real operator."""

import base64
import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.base.errors import Fatal
from containerboot.commands import fleet as fleet_command
from containerboot.commands.fleet import Fleet
from containerboot.kube.objects import Pod, Secret
from containerboot.kube.proxies import Proxy, changes_for_the_worse, list_proxies
from tests.lab.container import CONTROL
from tests.support.fleet import add_proxy, fleet


def test_it_lists_proxies_without_their_keys_and_tells_when_one_is_gone(lab):
    for name in ("wiki", "shop"):
        add_proxy(lab.namespace, name)
    printed, before = fleet(lab.namespace, "--json").stdout, lab.directory / "before.json"
    assert "PRIVATE" not in printed and "privkey" not in printed
    assert {(each["image_digest"], each["tailscale_version"]) for each in json.loads(printed)["proxies"]} == {
        ("ours@sha256:01", "1.102")
    }
    before.write_text(printed, encoding="utf-16")  # As PowerShell saves it.
    same = fleet(lab.namespace, "--since", before, "--context", "lab")
    assert same.returncode == 0
    assert same.stdout.splitlines()[2].split() == [
        "wiki-0",
        "Ingress",
        "apps/wiki",
        "wiki.lab.ts.net",
        "id-wiki",
        "Running",
        "0.1.0",
        "ours",
    ]
    assert f"{lab.namespace.name}/wiki-0" in fleet(lab.namespace, "-A").stdout

    for path in ("pods/wiki-0", "secrets/wiki-0", "pods/shop-0"):
        lab.namespace.cluster.call("DELETE", f"{lab.namespace.path}/{path}?gracePeriodSeconds=0")
    done = fleet(lab.namespace, "--since", before)
    assert done.returncode == 1
    assert "wiki-0 (Ingress apps/wiki) is gone" in done.stdout
    assert "shop-0 is no longer well: its Pod's state is NoPod" in done.stdout


def test_it_says_which_permission_is_lacking_and_that_a_namespace_is_the_wrong_one(lab):
    lab.namespace.create("serviceaccounts", "viewer")
    lab.namespace.grant("viewer", [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])
    for done, said in (
        (
            fleet(lab.namespace, token=lab.namespace.account_files("viewer")["token"]),
            "no permission to list secrets in",
        ),
        (fleet(lab.namespace, token="expired"), "does not accept your credentials"),
        (fleet(lab.namespace, "-n", "default"), "no proxy of the operator's in namespace default. Give --namespace"),
    ):
        assert (done.returncode, done.stdout) == (3, "")
        assert said in done.stderr


def test_the_first_kubeconfig_that_names_a_current_context_wins(lab):
    add_proxy(lab.namespace, "wiki")
    empty, other = lab.directory / "empty", lab.directory / "other"
    empty.touch()
    other.write_text(KUBECONFIG.replace("PORT", "1"))
    ours = lab.namespace.kubeconfig()
    assert "1 of 1 well" in fleet(lab.namespace, env={"KUBECONFIG": f"absent:{empty}:{ours}:{other}"}).stdout
    assert "127.0.0.1:1 cannot be reached" in fleet(lab.namespace, env={"KUBECONFIG": f"{other}:{ours}"}).stderr


def test_it_reaches_a_cluster_through_tailscaleds_own_proxies(lab):
    """Only the proxy knows the server's name, as with MagicDNS."""
    add_proxy(lab.namespace, "wiki")
    pod = lab.sidecar(TS_SOCKS5_SERVER="127.0.0.1:1055", TS_OUTBOUND_HTTP_PROXY_LISTEN="127.0.0.1:1055")
    pod.start()

    def through(proxy_url=None, **env):
        fields = {"server": "https://kubernetes.default.svc"} | ({"proxy-url": proxy_url} if proxy_url else {})
        return fleet(lab.namespace, on=pod, env={"KUBECONFIG": lab.namespace.kubeconfig(**fields), **env})

    for done in (
        through("socks5://127.0.0.1:1055", NO_PROXY="*"),
        through("http://127.0.0.1:1055", HTTPS_PROXY="http://127.0.0.1:1"),
        through(HTTPS_PROXY="socks5://127.0.0.1:1055", https_proxy="http://127.0.0.1:1"),
        through(https_proxy="127.0.0.1:1055"),
        fleet(lab.namespace, on=pod, env={"HTTPS_PROXY": "127.0.0.1:1", "NO_PROXY": "a.example,10.42.0.0/16"}),
        fleet(lab.namespace, on=pod, env={"ALL_PROXY": "socks5://127.0.0.1:1"}),
    ):
        assert "1 of 1 well" in done.stdout, done.stderr
    for proxy, said in (
        ("socks5://ann:hunter2@127.0.0.1:1", "through the proxy socks5://ann:<hidden>@127.0.0.1:1: Connection refused"),
        ("ftp://127.0.0.1:1", "write http://, https:// or socks5://"),
        ("http://127.0.0.1:port", "write http://, https:// or socks5://"),
    ):
        done = through(proxy)
        assert (done.returncode, len(done.stderr.splitlines())) == (3, 1)
        assert said in done.stderr


def looks(monkeypatch, *results):
    """A cluster that gives these, one for each look and then the last for ever, on a clock that only sleep moves."""
    clock, left = SimpleNamespace(now=0), list(results)
    monkeypatch.setattr(
        fleet_command,
        "time",
        SimpleNamespace(monotonic=lambda: clock.now, sleep=lambda s: vars(clock).update(now=clock.now + s)),
    )

    def look():
        if isinstance(result := left.pop(0) if left[1:] else left[0], Fatal):
            raise result
        return result

    return look, clock


OLD_POD, NEW_POD = (Fleet([Proxy(namespace="", name="a-0", well=True, pod_uid=uid)]) for uid in ("old", "new"))
ROLLING = Fleet([], ["a-0 is no longer well"])


def test_wait_outlasts_a_roll_that_begins_late_and_cuts_the_way_to_the_cluster(monkeypatch):
    look, clock = looks(monkeypatch, *[OLD_POD] * 5, *[ROLLING] * 30, Fatal("away"), NEW_POD)
    assert fleet_command._await_settled(look, 300) == NEW_POD
    assert 72 + fleet_command.SETTLED_SECONDS <= clock.now < 120


@pytest.mark.parametrize("seconds", [0, 61])
def test_wait_ends_on_time_with_what_is_still_wrong(monkeypatch, seconds):
    look, clock = looks(monkeypatch, ROLLING)
    assert (fleet_command._await_settled(look, seconds), clock.now) == (ROLLING, seconds)


def test_wait_cannot_tell_if_the_cluster_is_away_at_the_end(monkeypatch):
    with pytest.raises(Fatal):
        fleet_command._await_settled(looks(monkeypatch, OLD_POD, Fatal("away"))[0], 60)


KUBECONFIG = """
current-context: home
contexts: [{name: home, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:PORT"}}]
users: [{name: u, user: {token: hush}}]
"""


@pytest.mark.parametrize(
    ("content", "argv", "said"),
    [
        (None, [], "does not exist. Set KUBECONFIG"),
        ("", [], "There is no cluster to ask"),
        ("token: hush\n  : [", [], "is not YAML at line 2"),
        (KUBECONFIG, ["--context", "work"], "no context 'work'. Give --context one of: home."),
        (KUBECONFIG, [], "cannot be reached: Connection refused"),
        (KUBECONFIG.replace("cluster: c,", "cluster: d,"), [], "cannot be used"),
        (KUBECONFIG.replace("hush", '"hush\\nhush"'), [], "is not one line of text"),
        (KUBECONFIG, ["--since", "config"], "Make one with `containerbootctl fleet --json`"),
    ],
    ids=["absent", "empty", "broken", "context", "closed", "cluster", "token", "since"],
)
def test_with_no_cluster_it_says_why(tmp_path, content, argv, said):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if content is not None:
            (tmp_path / "config").write_text(content.replace("PORT", str(closed.getsockname()[1])))
        env = {"KUBECONFIG": "config"}
        done = subprocess.run([CONTROL, "fleet", *argv], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1)
    assert said in done.stderr
    assert "hush" not in done.stderr


def test_the_workstations_commands_import_nothing_that_needs_linux():
    script = "import sys, containerboot.__main__, containerboot.commands.cli, containerboot.commands.fleet"
    script += ", containerboot.commands.why, containerboot.commands.proxy_class; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"asyncinotify", "pyroute2", "iptc", "containerboot.run"} & set(loaded)


def row(container=(), /, **stored):
    metadata = {"name": "a-0", "uid": "now", "creationTimestamp": "2030-01-01T00:00:00Z"}
    status = {"containerStatuses": [{"name": "ts", "ready": True, "state": {"running": {}}, **dict(container)}]}
    pod = {"metadata": metadata, "spec": {"containers": [{"name": "ts", "env": [{"name": "TS_KUBE_SECRET"}]}]}}
    data = {key: base64.b64encode(value).decode() for key, value in ({"device_fqdn": b"a."} | stored).items()}
    secret = msgspec.convert({"metadata": metadata, "data": data}, Secret)
    (proxy,) = list_proxies([msgspec.convert(pod | {"status": status}, Pod)], [secret])
    return proxy


@pytest.mark.parametrize(
    ("tie", "counts"),
    [({"pod_uid": "now"}, True), ({"pod_uid": "old"}, False), ({"started": 2**31}, True), ({"started": 9}, False)],
)
def test_only_this_pods_summary_counts(tie, counts):
    proxy = row(containerboot_status=json.dumps({"version": "9", "troubles": ["bad"], **tie}).encode())
    assert (proxy.version, proxy.well) == (("9", False) if counts else ("", True))


@pytest.mark.parametrize(
    ("waiting", "ended", "words"),
    [
        ({"reason": "CrashLoopBackOff", "message": "back-off"}, {"message": "No\nsocket.\n"}, "No socket."),
        ({"reason": "CrashLoopBackOff"}, {"reason": "OOMKilled"}, "It was killed for memory. Raise"),
        ({"reason": "ImagePullBackOff", "message": "no such image"}, {"message": "old"}, "no such image"),
    ],
)
def test_a_proxy_that_does_not_run_has_its_last_words(waiting, ended, words):
    assert row({"state": {"waiting": waiting}, "lastState": {"terminated": ended}}).last_words.startswith(words)
    assert row({"lastState": {"terminated": ended}}).last_words == ""


def test_a_name_that_an_earlier_pod_left_is_no_sign_of_life():
    assert (row(pod_uid=b"old").pod_state, row(pod_uid=b"now").pod_state) == ("NotInService", "Running")


@given(
    st.dictionaries(st.sampled_from(["containerboot_status", "egress-services", "_current-profile", "p"]), st.binary())
)
def test_a_damaged_secret_still_gives_a_row(stored):
    assert row(**stored).device_name == "a"


proxies = st.builds(Proxy, name=st.just("a-0"), restarts=st.integers(0, 3), pod_state=st.just("Error"))


@given(proxies)
def test_nothing_is_worse_than_itself_and_a_restart_is_worse(proxy):
    assert list(changes_for_the_worse([proxy], [proxy])) == []
    restarted = msgspec.structs.replace(proxy, restarts=proxy.restarts + 1)
    assert bool(list(changes_for_the_worse([proxy], [restarted]))) == proxy.well
