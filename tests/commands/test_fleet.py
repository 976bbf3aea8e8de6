"""`fleet`. tests/product/test_operator.py runs it under the real operator."""

import base64
import json
import socket
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.kube.proxies import Pod, Proxy, Secret, list_proxies, worsenings
from tests.lab.container import CONTROL
from tests.support.fleet import add_proxy, fleet


def test_it_lists_proxies_without_their_keys_and_tells_when_one_is_gone(lab):
    for name in ("wiki", "shop"):
        add_proxy(lab.namespace, name)
    printed, before = fleet(lab.namespace, "--json").stdout, lab.directory / "before.json"
    assert "PRIVATE" not in printed and "privkey" not in printed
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
        (KUBECONFIG, ["--since", "config"], "Make one with `containerbootctl fleet --json`"),
    ],
    ids=["absent", "empty", "broken", "context", "closed", "since"],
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
    script += ", containerboot.commands.proxy_class; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"asyncinotify", "pyroute2", "iptc", "containerboot.run"} & set(loaded)


def row(**stored):
    metadata = {"name": "a-0", "uid": "now", "creationTimestamp": "2030-01-01T00:00:00Z"}
    status = {"containerStatuses": [{"name": "ts", "ready": True, "state": {"running": {}}}]}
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
    assert list(worsenings([proxy], [proxy])) == []
    restarted = msgspec.structs.replace(proxy, restarts=proxy.restarts + 1)
    assert bool(list(worsenings([proxy], [restarted]))) == proxy.well
