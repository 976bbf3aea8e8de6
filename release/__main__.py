"""Build HEAD for both architectures, push one index, and sign it. It is tagged only once it is signed."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from release.layout import Descriptor, Layout
from release.settings import Refused, Settings, read_settings
from release.tags import check_tag_is_free, tags_for

ARCHITECTURES = ("amd64", "arm64")
MANUAL_PLACEHOLDER = "https://git.example.com/containerboot"


def _run(*argv: object) -> None:
    subprocess.run([*map(str, argv)], check=True, stdout=sys.stderr)


def _output(*argv: object) -> str:
    return subprocess.run([*map(str, argv)], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def _value_in(path: Path, pattern: str) -> str:
    (value,) = re.findall(pattern, path.read_text())
    return str(value)


def export_source(settings: Settings, commit: str, source: Path) -> None:
    """Only the commit goes into a release, and none of the checkout's other files, times or modes."""
    source.mkdir()
    _run("git", "-c", "tar.umask=022", "archive", f"--output={source}.tar", commit)
    _run("tar", "-xf", f"{source}.tar", "-C", source)
    alerts = (source / "examples/monitoring/alerts.yaml").read_text()
    shared = source / "rootfs/usr/share/containerboot"
    shared.mkdir(parents=True)
    alerts = re.sub(r"(?m)^#.*git\.example\.com.*\n", "", alerts).replace(
        MANUAL_PLACEHOLDER, settings.manual_at(commit)
    )
    (shared / "alerts.yaml").write_text(alerts)


def build(settings: Settings, architecture: str, arguments: dict[str, str], source: Path) -> Path:
    """Return the directory that holds the image."""
    exported, id_file = source.with_name(architecture), source.with_name("id")
    options = [
        "--layers=false",  # No cached step brings back packages of an earlier day.
        *("--format=docker", "--identity-label=false", f"--platform=linux/{architecture}", f"--iidfile={id_file}"),
        f"--timestamp={_output('git', 'show', '--no-patch', '--format=%ct', arguments['COMMIT'])}",
        f"--label=org.opencontainers.image.source={settings.source_url}",
        *(f"--build-arg={name}={value}" for name, value in arguments.items()),
    ]
    _run(*settings.podman, "build", *options, *settings.build_options, source)
    _run(*settings.podman, "push", "--quiet", id_file.read_text().strip(), f"dir:{exported}")
    return exported


def sign(settings: Settings, index: Descriptor, images: list[Descriptor], directory: Path) -> None:
    options = ["--yes", f"--key={settings.key}"]
    options += [] if settings.logs_publicly else ["--use-signing-config=false", "--tlog-upload=false"]
    for image in images:
        name, sbom = f"{settings.repository}@{image['digest']}", directory / "sbom.json"
        platform = f"--platform=linux/{image['platform']['architecture']}"
        _run("syft", "scan", f"registry:{name}", platform, f"--output=spdx-json={sbom}")
        _run("cosign", "attest", *options, "--type=spdxjson", f"--predicate={sbom}", name)
    _run("cosign", "sign", *options, "--recursive", f"{settings.repository}@{index['digest']}")


def release(settings: Settings, directory: Path) -> str:
    commit, source = _output("git", "rev-parse", "HEAD"), directory / "source"
    if subprocess.run(["cosign", "public-key", f"--key={settings.key}"], stdout=subprocess.DEVNULL).returncode:
        raise Refused("COSIGN_KEY cannot be opened. Check its path, and COSIGN_PASSWORD.")
    export_source(settings, commit, source)
    usual_tailscale = _value_in(source / "Dockerfile", r"TAILSCALE_VERSION=(v.+)")
    arguments = {
        "COMMIT": commit,
        "VERSION": _value_in(source / "containerboot/__init__.py", r'__version__ = "(.+)"'),
        "TAILSCALE_VERSION": usual_tailscale,
    } | settings.build_arguments
    tags = tags_for(arguments["VERSION"], arguments["TAILSCALE_VERSION"], usual_tailscale)
    for each in tags:
        check_tag_is_free(f"{settings.repository}:{each}", commit, may_be_new=True)

    layout = Layout(directory / "layout")
    images = [layout.add_image(build(settings, each, arguments, source)) for each in ARCHITECTURES]
    index = layout.add_index(images)
    _run("crane", "push", layout.directory, f"{settings.repository}@{index['digest']}")
    sign(settings, index, images, directory)
    for each in tags:  # Again, since the repository exists now, and so no 401 can hide a tag.
        check_tag_is_free(f"{settings.repository}:{each}", commit, may_be_new=False)
    for each in tags:
        _run("crane", "tag", f"{settings.repository}@{index['digest']}", each)
    return f"{settings.repository}:{tags[0]}@{index['digest']}"


def main() -> None:
    os.umask(0o022)
    os.environ["SYFT_CHECK_FOR_APP_UPDATE"] = "false"
    try:
        with tempfile.TemporaryDirectory(prefix="containerboot-release-") as directory:
            print(release(read_settings(os.environ), Path(directory)))
    except Refused as error:
        sys.exit(str(error))
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.cmd[0]} failed, as it says above. No tag has moved.")


main()
