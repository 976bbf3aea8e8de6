"""`why` and `fleet --sites` on objects in the real API server. tests/engines/test_why.py has a real kubelet."""

import json
import time
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from containerboot.commands.sites.find import Site, find, namespace_in, similar
from containerboot.kube.objects import Ingress, Service
from containerboot.kube.summary import MOST_EXPLAINED, MOST_FINDINGS, Finding, fitted
from tests.lab.cluster import Secret
from tests.lab.container import CONTROL
from tests.support.fleet import add_proxy, fleet, why
from tests.support.sites import Sites

HOSTILE = "\x1b]0;x\x07\u202e\n"


def ingress(namespace, name, host, published="", annotations=None, **spec):
    spec = {"ingressClassName": "tailscale", "tls": [{"hosts": [host]}], **spec}
    spec["defaultBackend"] = {"service": {"name": f"{name}-app"}}
    metadata = {"namespace": namespace, "name": name, "annotations": annotations or {}}
    status = {"loadBalancer": {"ingress": [{"hostname": published}]}}
    return Site(msgspec.convert({"metadata": metadata, "spec": spec, "status": status}, Ingress))


def service(namespace, name, **annotations):
    annotations = {f"tailscale.com/{key.replace('_', '-')}": value for key, value in annotations.items()}
    return Site(
        msgspec.convert({"metadata": {"namespace": namespace, "name": name, "annotations": annotations}}, Service)
    )


EVERYTHING = [
    ingress("apps", "docs", "wiki", "wiki.lab.ts.net", {"tailscale.com/proxy-group": "in"}),
    ingress("apps", "shop", "shop"),
    ingress("test", "shop", "shop-test", "shop-test-1.lab.ts.net"),
    ingress("apps", "blog", "blog", ingressClassName="nginx"),
    service("apps", "docs"),
    service("apps", "docs-app"),
    service("apps", "mail", expose="true"),
    service("apps", "db", tailnet_fqdn="postgres.lab.ts.net."),
    service("svc", "cache", tailnet_ip="fd7a:115c:a1e0::1"),
]


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        (
            ["wiki", " Wiki.lab.ts.net. ", "https://ann@wiki.lab.ts.net:443/a?b", "wiki:443/a", "svc:wiki"],
            ["ingress/apps/docs"],
        ),
        (["docs", "apps/docs", "ingress/docs", "ing/apps/docs", "apps/docs-app"], ["ingress/apps/docs"]),
        (["shop.lab.ts.net", "apps/shop"], ["ingress/apps/shop"]),
        (["shop-test", "shop-test-1", "http://shop-test-1/"], ["ingress/test/shop"]),
        (["shop"], ["ingress/apps/shop", "ingress/test/shop"]),
        (["blog"], ["ingress/apps/blog"]),
        (["apps-mail", "svc/mail"], ["service/apps/mail"]),
        (["db", "postgres", "postgres.lab.ts.net", "db.apps.svc.cluster.local:5432"], ["service/apps/db"]),
        (["svc/cache", "fd7a:115c:a1e0::1", "http://[fd7a:115c:a1e0::1]:80/"], ["service/svc/cache"]),
        (["wiki.other.ts.net", "svc:shop", "test/docs", "", "/"], []),
    ],
)
def test_a_name_means_what_its_owner_knows_by_it(names, meant):
    for name in names:
        assert [each.reference for each in find(name, EVERYTHING)] == meant, name
        assert namespace_in(name) in ("", "apps", "test")


@given(st.text() | st.text("/:.@[]svcwik"))
def test_any_name_gets_sites_or_candidates(name):
    assert find(name, EVERYTHING) or similar(name, EVERYTHING)
    assert namespace_in(name).isascii()


@given(st.integers(0, 300), st.text(max_size=9))
def test_findings_fit_the_secret_and_a_flood_of_one_kind_hides_no_other(count, text):
    flood = [Finding("backend", "notice", f"{number}{text * 30}", text * 99) for number in range(count)]
    kept = fitted([*flood, Finding("visits", "notice", "svc:wiki", "they fail")])
    assert Finding("visits", "notice", "svc:wiki", "they fail") in kept
    assert len(kept) == min(count + 1, MOST_FINDINGS) and sum(bool(each.reason) for each in kept) <= MOST_EXPLAINED


def chain(lab, name, *argv, **options):
    done = why(lab.namespace, name, "--json", "--operator-namespace", lab.namespace.name, *argv, **options)
    return done.returncode, json.loads(done.stdout)


def test_it_names_the_first_broken_link_and_the_fleet_has_a_row_for_each_site(lab):
    sites, here = Sites(lab.namespace), lab.namespace.name
    refused = f"Visits to svc:shop fail, 9 of 9 seen: {HOSTILE}"
    findings = [{"topic": "visits", "effect": "notice", "subject": "svc:shop", "reason": refused}]
    sites.group("in", ["wiki", "shop", "port", "gone", "empty", "moved", "bare"], findings=findings)
    sites.plain("open", is_public=True)
    call, networking = sites.cluster.call, f"/apis/networking.k8s.io/v1/namespaces/{here}"
    call("PATCH", f"{networking}/ingresses/port", {"spec": {"defaultBackend": {"service": {"port": {"number": 81}}}}})
    call("DELETE", f"{lab.namespace.path}/services/gone")
    call("DELETE", f"/apis/discovery.k8s.io/v1/namespaces/{here}/endpointslices/empty")
    call("PATCH", f"{networking}/ingresses/moved", {"spec": {"defaultBackend": {"service": {"name": "wiki"}}}})
    Secret(lab.namespace, "bare.lab.ts.net").patch({"tls.crt": ""})
    expected = {
        "port": ("service", f"Service {here}/port", "has no TCP port 81, which Ingress"),
        "gone": ("service", f"Service {here}/gone", "does not exist. Create it"),
        "empty": ("endpoints", f"Service {here}/empty", "has no ready endpoints"),
        "moved": ("config", f"ConfigMap {here}/in-ingress-config", "lacks what Ingress"),
        "bare": ("certificate", f"Secret {here}/bare.lab.ts.net", "has no certificate"),
        "shop": ("visits", f"Pod {here}/in-0", "9 of 9 seen"),
    }
    listed = fleet(lab.namespace, "--sites", "--json").stdout
    rows = {
        each["name"].rpartition("/")[2]: each for each in json.loads(listed)["sites"] if f"/{here}/" in each["name"]
    }
    assert {name: (row["verdict"], row["public"]) for name, row in rows.items()} == {
        "wiki": ("well", False),
        "open": ("well", True),
        **dict.fromkeys(expected, ("broken", False)),
    }
    for name, (link, named, words) in expected.items():
        cause = rows[name]["cause"]
        assert (cause["link"], cause["object"]) == (link, named) and words in cause["detail"]
    assert chain(lab, f"{here}/port") == (1, rows["port"])
    assert chain(lab, f"{here}/wiki") == (0, rows["wiki"])
    assert [each["link"] for each in rows["wiki"]["links"]] == [
        *("ingress", "service", "endpoints", "proxy", "config", "certificate", "advertised", "approved", "visits")
    ]

    plugin = str(Path(CONTROL).with_name("kubectl-containerboot"))
    printed = why(lab.namespace, "svc:shop", "-n", here, "--operator-namespace", here, program=plugin).stdout
    table = fleet(lab.namespace, "--sites").stdout
    assert printed.splitlines()[-1].startswith(f"Broken       Pod {here}/in-0 says: Visits to svc:shop fail")
    assert [f"ingress/{here}/open", "site", "open", "-", "PUBLIC", "well"] in map(str.split, table.splitlines())
    assert all(line.isprintable() for line in (printed + table).split("\n")) and "PRIVATE" not in listed


def test_a_link_that_the_user_may_not_see_is_never_well(lab):
    Sites(lab.namespace).group("in", ["wiki"])
    here = lab.namespace.name
    lab.namespace.create("serviceaccounts", "viewer")
    token = lab.namespace.account_files("viewer")["token"]
    code, said = chain(lab, "wiki", token=token)
    assert code == 3 and "no permission to list ingresses in every namespace" in said["error"]

    rule = {
        "apiGroups": ["", "networking.k8s.io"],
        "resources": ["pods", "services", "ingresses"],
        "verbs": ["get", "list"],
    }
    lab.namespace.grant("viewer", [rule])
    code, found = chain(lab, "wiki", token=token)
    assert (code, found["verdict"]) == (3, "not checked")
    assert {each["link"] for each in found["links"] if each["result"] == "ok"} == {"ingress", "service"}
    assert {each["needs"] for each in found["links"] if each["result"] != "ok"} == {
        f"{verb} in namespace {here}" for verb in ("list endpointslices", "get secrets", "get configmaps")
    }


def test_an_unknown_or_ambiguous_name_gets_the_candidates(lab):
    sites, here = Sites(lab.namespace), lab.namespace.name
    sites.ingress("wiki", host="docs")
    sites.ingress("docs", host="manual")
    for name, words, candidates in (("wikki", "No Ingress or", ["wiki"]), ("docs", "fits 2", ["docs", "wiki"])):
        code, said = chain(lab, name, "-n", here)
        assert (code, said["candidates"]) == (3, [f"ingress/{here}/{each}" for each in candidates])
        assert words in said["error"]
    assert "has no proxy Pod" in chain(lab, said["candidates"][0])[1]["cause"]["detail"]


@pytest.mark.parametrize(
    ("summary", "words"),
    [
        ({"findings": None}, "runs an earlier containerboot"),
        ({"unlisted": 7}, "more troubles and notices than it can report"),
        ({"written": -240, "held_until": 60}, "That was 4 min ago"),
    ],
)
def test_the_silence_of_a_pod_that_could_not_speak_is_not_well(lab, summary, words):
    Sites(lab.namespace).plain("wiki")
    secret = Secret(lab.namespace, "wiki-0")
    times = {key: int(time.time()) + summary[key] for key in summary.keys() & {"written", "held_until"}}
    secret.patch({"containerboot_status": json.dumps(secret.json("containerboot_status") | summary | times)})
    code, found = chain(lab, f"{lab.namespace.name}/wiki")
    assert (code, found["verdict"], found["cause"]["link"]) == (0, "no fault seen", "visits")
    assert words in found["cause"]["detail"]
    assert ("wiki-0: its news is 4 min old" in fleet(lab.namespace).stdout) == bool(times)


def test_a_dead_backend_of_a_replica_that_has_left_the_service_to_another_breaks_nothing(lab):
    sites, dead = (
        Sites(lab.namespace),
        {"topic": "backend", "effect": "notice", "subject": "svc:wiki", "reason": "Dead"},
    )
    sites.group("in", ["wiki"])
    labels = {"tailscale.com/parent-resource-type": "proxygroup", "tailscale.com/parent-resource": "in"}
    summary = {"version": "0.2.0", "pod_uid": add_proxy(lab.namespace, "also", labels), "findings": [dead]}
    first, second = (Secret(lab.namespace, name) for name in ("in-0", "also-0"))
    second.patch(
        {key: first[key] for key in ("_current-profile", "_serve_1")} | {"containerboot_status": json.dumps(summary)}
    )
    assert chain(lab, f"{lab.namespace.name}/wiki")[1]["verdict"] == "doubtful"
    second.patch({"profile-1": first["profile-1"]})
    assert chain(lab, f"{lab.namespace.name}/wiki")[1]["verdict"] == "broken"
