"""The examples in the README and the docs run as they are, and their links lead somewhere."""

import re
import runpy

import pytest

import otel_ml
from support import ROOT, cli, python_blocks
from support.aws import aws  # noqa: F401

INDEX = ROOT / "docs/README.md"
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
# The tutorial has test_tutorial.py. The others need Ray or the frameworks, and are run by the tests
# in their own folders.
RUN_ELSEWHERE = {
    *("tutorial.md", "coming-from.md", "layers.md", "ray.md", "frameworks.md", "trackers.md")
}
WITH_PYTHON = [p for p in PAGES if "```python" in p.read_text() and p.name not in RUN_ELSEWHERE]


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", WITH_PYTHON, ids=name)
def test_a_pages_python_runs(page, script, aws):  # noqa: F811
    aws.client("s3").create_bucket(Bucket="my-bucket")
    prose = " ".join(page.read_text().split())
    if "To get data for the examples on this page, run `otel-ml demo`" in prose:
        cli("demo")
    child = script("\n".join(python_blocks(page)))
    errors = child.communicate()[1]

    assert child.returncode == 0, errors
    assert "closed with trouble" not in errors


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_index_lists_every_page_once_under_its_folder():
    listed = []
    for group in INDEX.read_text().split("\n## ")[1:]:
        folder = group.split("\n")[0].lower()
        listed += [(folder, path) for path in re.findall(r"^\| \[.*?\]\((.*?)\)", group, re.M)]

    pages = [page for page in INDEX.parent.rglob("*.md") if page != INDEX]
    assert sorted(listed) == sorted(
        (page.parent.name, str(page.relative_to(INDEX.parent))) for page in pages
    )


def test_the_first_example_learns():
    runpy.run_path(str(ROOT / "examples/train.py"))
    assert otel_ml.read().summary("loss")["best"][0].as_py() < 0.02
