"""The documentation's Python examples run, and its relative links name existing files."""

import re
from pathlib import Path

import pytest

from metagrad_optax import demo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_exist(page):
    text, namespace = page.read_text(encoding="utf-8"), {}
    for example in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(example, str(page), "exec"), namespace)
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / target).exists(), target


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error")
def test_demo_gives_no_warning_and_metagrad_has_the_lowest_regret(capsys):
    demo.main()
    rows = capsys.readouterr().out.splitlines()[-3:]
    for row in rows:
        metagrad_regret, *peer_regrets = (float(cell.replace(",", "")) for cell in row.split()[-4:])
        assert metagrad_regret < min(peer_regrets), row
