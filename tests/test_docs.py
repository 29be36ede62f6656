"""The documentation's examples run, its links resolve, and it covers the public names."""

import re
import shlex
import shutil

import pytest
from support import ROOT, run_cli

import collinea as cl
from collinea.options import OPTION_DECLARATIONS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_examples(page, "(?:python|console)")], ids=lambda page: page.name
)
def test_documentation_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cl.datasets.diabetes().parent, "src/collinea/datasets")
    shutil.copy(cl.datasets.diabetes(), tmp_path)
    exec("\n".join(extract_examples(page, "python")), {})
    for line in "".join(extract_examples(page, "console")).splitlines():
        if line.startswith("$ collinea"):
            result = run_cli(*shlex.split(line)[2:])
            assert result.exit_code == 0, result.stderr
        elif line != "...":
            assert line in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", page.read_text(encoding="utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_documentation_mentions_all_public_names():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in (*cl.__all__, *OPTION_DECLARATIONS) if not re.search(rf"`(cl\.)?{name}\b", manual)] == []
