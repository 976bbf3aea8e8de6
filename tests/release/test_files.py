"""The files for building and adopting a release, each read by its own real tool."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from containerboot import __version__
from release.settings import Refused, read_settings
from release.tags import check_tag_is_free, tags_for
from tests.lab import parts
from tests.lab.parts import CHECKOUT
from tests.support.adoption import kustomize_operator

# As much of nixpkgs as default.nix uses. Each builder gives back what it was given.
STAND_IN = """
let
  named = names: builtins.listToAttrs (map (name: { inherit name; value = name; }) names);
  tailscale = iptables: rec {
    old = {
      inherit iptables;
      version = "1.96.5";
      tags = [ "ts_include_cli" ];
      ldflags = [ "-s" "-X tailscale.com/version.longStamp=1.96.5" ];
    };
    overrideAttrs = change: old // change old;
  };
  same = given: given;
in named [ "iptables-legacy" "nftables" "busybox" ] // {
  tailscale.override = given: tailscale given.iptables;
  python3.pkgs = named (builtins.fromJSON ''LIBRARIES'') // { buildPythonApplication = same; };
  lib = { lowPrio = same; fileset = { toSource = _: "source"; unions = same; }; };
  dockerTools = { buildLayeredImage = given: given // { extraCommands = ""; }; caCertificates = "certificates"; };
  buildEnv = same;
  fetchFromGitHub = same;
}
"""
LIBRARIES = [re.match(r"[\w-]+", each)[0] for each in parts.PROJECT["dependencies"]]


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checkers():
    packages = ["actionlint", "zizmor", "kubernetes-helm", "kubernetes-client=1.34"]
    return parts.from_conda("release-checkers", "zizmor", packages, "It comes from conda-forge")


def proxy_images(rendered):
    (operator,) = (each for each in yaml.safe_load_all(rendered) if each and each["kind"] == "Deployment")
    (container,) = operator["spec"]["template"]["spec"]["containers"]
    assert "k8s-operator" in container["image"]
    return [each["value"] for each in container["env"] if each["name"] == "PROXY_IMAGE"]


def test_the_kustomize_component_sets_the_operators_proxy_image_and_adds_the_role(tmp_path, version):
    documents = filter(None, yaml.safe_load_all(parts.operator_manifest(version).read_text()))
    kustomize_operator(tmp_path, documents, "registry.example.com/ours:1")
    built = run(checkers() / "kubectl", "kustomize", tmp_path)
    assert proxy_images(built) == ["registry.example.com/ours:1"]
    added = [each for each in yaml.safe_load_all(built) if each["metadata"]["name"] == "containerboot-watch"]
    assert added == list(yaml.safe_load_all((CHECKOUT / "examples/watch.yaml").read_text()))


def test_the_helm_values_set_it_too(version):
    chart = parts.operator_manifest(version).parents[1] / "chart"
    rendered = run(checkers() / "helm", "template", chart, f"--values={CHECKOUT}/examples/helm-values.yaml")
    assert proxy_images(rendered) == [f"registry.example.com/containerboot:{__version__}"]


def test_the_workflow_passes_both_checkers_and_calls_only_targets_that_exist():
    workflow = parts.CHECKOUT / ".github/workflows/build.yaml"
    run(checkers() / "actionlint", workflow)
    run(checkers() / "zizmor", "--offline", "--pedantic", workflow)
    called = " ".join(re.findall(r"run: make (.+)", workflow.read_text())).split()
    assert "release" in called and set(called) <= set(
        re.findall(r"(?m)^([\w-]+):", (CHECKOUT / "Makefile").read_text())
    )


def evaluate_nix(arguments=""):
    parts.system_tools({"nix-instantiate": "nix-bin"}, "--no-install-recommends")
    pkgs = STAND_IN.replace("LIBRARIES", json.dumps([*LIBRARIES, "flit-core"]))
    expression = f"import {CHECKOUT}/default.nix {{ pkgs = {pkgs}; {arguments} }}"
    return json.loads(
        run("nix-instantiate", "--store", "dummy://", "--eval", "--strict", "--json", "--expr", expression)
    )


def test_nix_has_our_version_and_libraries_and_all_that_an_image_must_hold():
    found = evaluate_nix('commit = "abc";')
    package, tailscale, image = found["containerboot"], found["tailscale"], found["image"]
    assert (package["version"], package["dependencies"]) == (__version__, LIBRARIES)
    before, after = re.findall(r"'(.*?)'", package["postPatch"])
    assert before in (parts.CHECKOUT / "containerboot/__init__.py").read_text() and after == '__commit__ = "abc"'
    assert {"ts_kube", "ts_package_container"} < set(tailscale["tags"]) and tailscale["iptables"] == "iptables-legacy"
    programs, certificates = image["contents"]
    assert programs["paths"] == [package, tailscale, "iptables-legacy", "nftables", "busybox"]
    assert (certificates, image["tag"]) == ("certificates", f"{__version__}-tailscale1.96.5")
    assert image["config"]["Entrypoint"] == ["/bin/containerboot"]


def test_nix_takes_another_version_of_tailscale():
    found = evaluate_nix(f'tailscaleVersion = "{parts.NEW}"; tailscaleHash = "a"; tailscaleVendorHash = "b";')
    tailscale = found["tailscale"]
    assert (tailscale["src"]["tag"], tailscale["src"]["hash"], tailscale["vendorHash"]) == (f"v{parts.NEW}", "a", "b")
    assert [flag.rpartition("=")[2] for flag in tailscale["ldflags"]] == ["-s", parts.NEW, parts.NEW]
    assert found["image"]["tag"] == f"{__version__}-tailscale{parts.NEW}"


def test_a_release_names_every_wrong_setting_before_it_builds(tmp_path):
    wrong = {"REGISTRY": "https://registry.example.com", "SOURCE_URL": "https://me:secret@example.com/a"}
    env = wrong | {"DEBIAN_SNAPSHOT": "yesterday", "PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "release"], cwd=CHECKOUT, env=env, capture_output=True, text=True)
    named = [line.split()[0] for line in done.stderr.splitlines()]
    assert done.returncode == 1 and "secret" not in done.stderr
    assert named == [*wrong, "COSIGN_KEY", "DEBIAN_SNAPSHOT", "git", "tar", "podman", "crane", "syft", "cosign"]


@pytest.mark.parametrize(
    ("source", "manual"),
    [
        ("https://github.com/a/b.git", "https://github.com/a/b/blob/abc"),
        ("https://forge.example.com/github/b/", "https://forge.example.com/github/b/src/commit/abc"),
    ],
)
def test_the_manuals_address_follows_the_kind_of_forge(tmp_path, source, manual):
    for tool in ("git", "tar", "podman", "crane", "syft", "cosign"):
        os.symlink(sys.executable, tmp_path / tool)
    env = {"REGISTRY": "registry.example.com", "SOURCE_URL": source, "COSIGN_KEY": "k", "PATH": str(tmp_path)}
    assert read_settings(env).manual_at("abc") == manual


def test_make_image_and_make_release_give_the_name_that_the_readme_and_every_example_use():
    pages = [CHECKOUT / "README.md", *(path for path in (CHECKOUT / "examples").rglob("*") if path.is_file())]
    (name,) = {
        found for page in pages for found in re.findall(r"registry.example.com/containerboot:\S+", page.read_text())
    }
    assert f"--tag {name} " in run("make", "--dry-run", "image", cwd=CHECKOUT)
    assert name.rpartition(":")[2] in tags_for(__version__, f"v{parts.NEW}", f"v{parts.NEW}")
    assert tags_for("1.0.0", "v1.106.4", "v1.102.5") == ["1.0.0-tailscale1.106.4"]


class LikeQuay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = b"" if self.path == "/v2/" else b'{"errors": [{"code": "UNAUTHORIZED", "message": "no access"}]}'
        self.send_response(401 if body else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def test_a_registry_that_answers_401_for_a_new_repository_stops_a_release_only_after_the_push(monkeypatch):
    monkeypatch.setenv("PATH", str(parts.from_conda("crane", "crane", ["crane"], "It comes from conda-forge")))
    with ThreadingHTTPServer(("127.0.0.1", 0), LikeQuay) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        tagged = f"127.0.0.1:{registry.server_port}/team/containerboot:1.0.0"
        try:
            check_tag_is_free(tagged, "abc", may_be_new=True)
            with pytest.raises(Refused, match="UNAUTHORIZED"):
                check_tag_is_free(tagged, "abc", may_be_new=False)
        finally:
            registry.shutdown()


def test_the_pyroute2_of_nixpkgs_is_allowed():
    """tests/product/test_hosts.py runs the oldest release that is."""
    (oldest,) = (each.partition(">=")[2] for each in parts.PROJECT["dependencies"] if each.startswith("pyroute2"))
    assert tuple(map(int, oldest.split("."))) <= (0, 9, 6)
