"""The Python blocks of each page run in order, as one module, in a folder of their own."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

# The module's own code runs once. Its tests, if it has any, then record and replay.
RUNNER = """
import sys, test_page

if any(name.startswith("test_") for name in vars(test_page)):
    import pytest

    options = ["test_page.py", "-q", "-p", "tool_sandbox"]
    sys.exit(pytest.main([*options, "--sandbox-mode=record"]) or pytest.main(options))
"""


def read(page):
    return page.read_text(encoding="utf-8")


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", read(page), re.S | re.M))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path):
    needs = re.match(r"<!-- needs: (.*) -->", read(page))
    for package in needs[1].split() if needs else ():
        if not find_spec(package):
            pytest.skip(f"{page.name} needs {package}")
    for folder in ("seeds", "cassettes"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "test_page.py").write_text(code_of(page), encoding="utf-8")
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, env=env, check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", read(page), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_links_to_every_page():
    readme = read(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []
