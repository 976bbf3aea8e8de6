"""`check --proxyclass`."""

import json
import re
import subprocess

import pytest
import yaml

from containerboot.commands import proxy_class
from containerboot.settings import flags
from tests.lab import parts
from tests.lab.container import CONTROL

EXAMPLES = parts.CHECKOUT / "examples"


def document(**env):
    container = {"env": [{"name": name, "value": value} for name, value in env.items()]}
    spec = {"statefulSet": {"pod": {"tailscaleContainer": container}}}
    return yaml.safe_dump({"kind": "ProxyClass", "metadata": {"name": "mine"}, "spec": spec})


@pytest.fixture
def problems(tmp_path, capsys):
    def run(content):
        (tmp_path / "class.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        code = proxy_class.run(str(tmp_path / "class.yaml"), as_json=True)
        found = json.loads(capsys.readouterr().out)["problems"]
        assert code == bool(found)
        return found

    return run


@pytest.mark.parametrize("path", [EXAMPLES / "proxyclass.yaml", EXAMPLES / "monitoring/proxyclass.yaml"])
def test_the_examples_pass(path):
    done = subprocess.run([CONTROL, "check", "--proxyclass", path], env={}, capture_output=True, text=True)
    assert done.returncode == 0
    assert "valid for every kind of Pod" in done.stdout


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"TS_ENABLE_METRIC": "true"}, "You probably meant TS_ENABLE_METRICS"),
        ({"TS_ENABLE_METRICS": True}, "'TS_ENABLE_METRICS' is refused by the API server"),
        ({"CONTAINERBOOT_DRAIN": "soon"}, "CONTAINERBOOT_DRAIN='soon' is not a duration"),
        ({"TS_LOCAL_ADDR_PORT": "9002"}, "in the Pod of an egress ProxyGroup: TS_LOCAL_ADDR_PORT='9002'"),
        ({"TS_TAILSCALED_EXTRA_ARGS": "--verbos=1"}, "so tailscaled will not start. Write --verbose"),
        ({"CONTAINERBOOT_CERT_DIR": "/certs"}, "in the Pod of an ingress ProxyGroup: CONTAINERBOOT_CERT_DIR cannot"),
        ({"TS_HOSTNAME": "edge"}, "TS_HOSTNAME has no effect"),
    ],
)
def test_one_mistake_is_one_problem(problems, env, said):
    (problem,) = problems(document(**env))
    assert problem.startswith("ProxyClass mine: ") and said in problem


def test_a_file_as_people_save_it_means_the_same(problems):
    text = document(TS_ENABLE_METRICS="true", TS_LOCAL_ADDR_PORT="$(POD_IP):9100")
    listed = json.dumps({"kind": "List", "items": [yaml.safe_load(text)]})
    for content in (text.encode("utf-16"), text.encode("utf-8-sig"), text.replace("\n", "\r\n"), listed):
        assert problems(content) == []
    assert problems(f"---\n---\nkind: Service\n---\n{text}") == []


@pytest.mark.parametrize(
    ("content", "said"),
    [("a: [", "not valid YAML at line 1"), ("kind: Pod", "no document of kind"), (b"\xff\0\1", "not YAML text")],
)
def test_a_file_that_cannot_be_used_is_named(problems, content, said):
    assert said in problems(content)[0]


def test_we_know_every_flag_of_the_daemon(version):
    usage = subprocess.run([parts.tailscale(version) / "tailscaled", "--help"], capture_output=True, text=True).stderr
    listed = re.findall(r"(?m)^  -(\S+)( \w+)?$", usage)
    assert len(listed) > 10
    for name, value in listed:
        assert name in (flags.WITH_VALUE if value else flags.SWITCHES)
