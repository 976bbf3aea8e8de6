"""The docs stay in step with the code."""

import re

from containerboot.base import limits
from containerboot.settings.read import VARIABLES
from tests.lab.parts import CHECKOUT

SETTINGS = (CHECKOUT / "docs/settings.md").read_text()


def test_the_settings_reference_lists_exactly_the_variables_that_we_read():
    first_cells = re.findall(r"^\| (`[A-Z].*?) \|", SETTINGS, re.MULTILINE)
    assert sorted(name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)) == sorted(VARIABLES)


def test_the_stated_limits_are_the_real_ones():
    for stated in (
        f"{limits.FILE_BYTES // limits.MIB} MiB",
        f"{limits.NESTING_LEVELS} levels",
        f"{limits.CREDENTIAL_BYTES // limits.KIB} KiB",
        f"{limits.REQUEST_HEAD_BYTES // limits.KIB} KiB",
        f"{limits.REQUEST_BODY_BYTES // limits.MIB} MiB",
        f"{limits.REQUEST_SECONDS} s",
        f"{limits.OPEN_CONNECTIONS}",
        f"{limits.SLOW_REQUESTS} for each path",
    ):
        assert f"| {stated} |" in SETTINGS


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_link_between_pages_leads_to_a_file_and_to_one_heading():
    for page in (*CHECKOUT.glob("*.md"), *(CHECKOUT / "docs").rglob("*.md")):
        for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchors_of(target).count(anchor) == 1, f"{page.name}: {path}#{anchor}"


def test_every_recipe_has_a_place_in_the_manual():
    for path in (CHECKOUT / "examples/recipes").iterdir():
        assert f"recipes/{path.name}" in (CHECKOUT / "README.md").read_text()
