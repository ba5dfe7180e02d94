"""What the docs point to exists."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parent.parent
PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
FOLDERS = (".ci", "custom_kernels", "examples", "tests", "trimat_cutlass")
FILES = [file for folder in FOLDERS for file in (CHECKOUT / folder).rglob("*") if file.is_file()]


def short_name(page):
    return str(page.relative_to(CHECKOUT))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=short_name)
def test_every_link_and_anchor_resolves(page):
    broken = [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_every_page():
    assert set(PAGES) - {file for file, _ in links(CHECKOUT / "README.md")} == {CHECKOUT / "README.md"}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=short_name)
def test_every_source_file_that_is_named_exists(page):
    # Capitals stand for a name of the reader's choice.
    names = re.findall(r"`([a-z0-9_/]+\.(?:py|cu|cuh|cpp|h|json))`", prose(page))
    assert [name for name in names if not any(file.match(name) for file in FILES)] == []


def test_the_table_has_the_projects_environment_variables():
    sources = "".join(file.read_text(encoding="utf-8") for file in FILES if file.suffix == ".py")
    listed = re.findall(r"^\| `(TRIMAT_\w+)`", prose(CHECKOUT / "docs" / "environment.md"), re.MULTILINE)
    assert set(listed) == set(re.findall(r'"(TRIMAT_\w+)"', sources))
