"""The kustomize component, used as its first lines say."""

import shutil

import yaml

from tests.lab.parts import CHECKOUT


def kustomize_operator(directory, documents, image):
    component = shutil.copytree(CHECKOUT / "examples/kustomize", directory / "containerboot")
    lines = (component / "kustomization.yaml").read_text().splitlines()
    usage = yaml.safe_load("\n".join(line[2:] for line in lines[2:] if line.startswith("#")))
    name, _, tag = image.rpartition(":")
    usage["images"][0] |= {"newName": name, "newTag": tag}
    (directory / "operator.yaml").write_text(yaml.safe_dump_all(documents))
    (directory / "kustomization.yaml").write_text(yaml.safe_dump({"resources": ["operator.yaml"], **usage}))
