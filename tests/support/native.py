"""The image's programs in C, built with the machine's compiler."""

import subprocess

from tests.lab.parts import CHECKOUT


def build(directory, name, *flags):
    source = CHECKOUT / "native" / f"{name}.c"
    subprocess.run(["cc", "-Wall", "-Wextra", "-Werror", *flags, "-o", directory / name, source], check=True)
    return directory / name
