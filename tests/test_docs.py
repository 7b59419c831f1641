"""The manual's code runs as it is written, and what the manual points to exists."""

import re
import runpy
import subprocess

import pytest
import yaml

import zshard
from tests import services
from tests.manual import BLOCK, RECIPES, Prompt, runnable
from tests.support import ROOT

README = ROOT / "README.md"
PAGES = [ROOT / link for link in re.findall(r"\]\((docs/.*?)\)", README.read_text())]
# The recipes need a setting of their own, which tests/test_recipes.py gives them.
EXAMPLES = [page for page in PAGES if page != RECIPES and runnable(page.read_text())]


@pytest.mark.parametrize(
    "pages",
    [*([page] for page in EXAMPLES), pytest.param(EXAMPLES, marks=pytest.mark.slow)],
    ids=lambda pages: "all in turn" if len(pages) > 1 else pages[0].stem,
)
def test_pages_run_after_the_readme(pages, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    # The servers are this test's own, on free ports.
    replacements = {"8786": str(services.free_port())}
    if any(":9000" in page.read_text() for page in pages):
        replacements |= {
            ":9000": f":{request.getfixturevalue('s3_port')}",
            '"key": "..."': f'"key": "{services.KEY}"',
            '"secret": "..."': f'"secret": "{services.SECRET}"',
            "s3://runs/": f"s3://{services.BUCKET}/{tmp_path.name}/",
        }
    prompt = Prompt()
    for language, code in runnable("".join(page.read_text() for page in (README, *pages))):
        for old, new in replacements.items():
            code = code.replace(old, new)
        prompt.run(language, code)
    manifests = [file for file in tmp_path.rglob("zarr.json") if b'"save_id"' in file.read_bytes()]
    checkpoints = [file.parent for file in manifests if "_zshard-" not in str(file)]
    assert checkpoints and all(zshard.open(path).verify().ok for path in checkpoints)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_templates_parse_and_references_exist(page):
    parsers = {
        "python": lambda code: compile(code, page.name, "exec"),
        "sh": lambda code: subprocess.run(["bash", "-n", "-c", code], check=True),
        "yaml": yaml.safe_load,
    }
    for language, template, code in BLOCK.findall(text := page.read_text()):
        if template:
            parsers[language](code)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
    for file in re.findall(r"`(\w+/\w+\.py)`", text):
        assert (ROOT / "zshard" / file).exists() or (ROOT / file).exists(), file
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in tests] == []


def test_the_readme_lists_every_page():
    assert sorted(PAGES) == sorted((ROOT / "docs").glob("*.md"))


def test_the_api_reference_is_current_and_whole():
    writer = runpy.run_path(str(ROOT / "docs/write_api.py"))
    assert writer["PAGE"].read_text() == writer["reference"](), "run 'make docs'"
    documented = writer["PAGE"].read_text() + (ROOT / "docs/guarantees.md").read_text()
    assert [n for n in zshard.__all__ if not re.search(f"### {n}\n|`{n}`", documented)] == []
