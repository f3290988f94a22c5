"""The manual's links lead somewhere, and the messages that it quotes exist."""

import re

from tests.support import ROOT
from trainers._datasets.demo import demo_dataset

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """Returns the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 100
    assert broken == []


def test_the_tutorials_copy_the_demo_dataset_from_where_it_is():
    for family in ("darknet", "ultralytics"):
        assert f'/yolosweep/{demo_dataset().parent.name}"' in (ROOT / f"docs/tutorial-{family}.md").read_text()


def test_troubleshooting_quotes_only_real_messages():
    sources = [ROOT / "yolosweep_start.py", *(ROOT / "search").rglob("*.py"), *(ROOT / "trainers").rglob("*.py")]
    texts = "\n".join(path.read_text() for path in sources)
    symptoms = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quotes = re.findall(r"`(.*?)`", " ".join(symptoms))
    assert len(quotes) > 30
    assert [quote for quote in quotes if quote not in texts] == []
