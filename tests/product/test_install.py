"""The package as a user installs it, outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.lab import parts


def run(*argv, cwd="/"):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_joins_the_tailnet(lab, source):
    copy, venv = lab.directory / "source", lab.directory / "venv"
    shutil.copytree(
        parts.CHECKOUT / "containerboot", copy / "containerboot", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(parts.CHECKOUT / name, copy)
    pip = [sys.executable, "-m", "pip"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", f"--wheel-dir={lab.directory}", copy)
        (requirement,) = lab.directory.glob("*.whl")
    else:
        run("git", "init", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=lab", "-c", "user.email=lab@example.invalid", "commit", "-m", "Copy", cwd=copy)
        requirement = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*pip, "--python", venv / "bin/python", "install", "--no-compile", requirement)
    shutil.rmtree(copy)
    assert run(venv / "bin/python", "-c", "import containerboot; print(containerboot.__file__)").startswith(str(venv))

    pod = lab.proxy(TS_DEST_IP="10.43.0.30")
    container = pod.start(venv / "bin/containerboot")
    assert pod.secret["device_fqdn"] == pod.device.fqdn
    assert "no counter" in container.exec(venv / "bin/containerboot", "status").stdout  # The extra is not installed.
