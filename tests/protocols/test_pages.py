import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_test_that_the_threat_model_names_exists():
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs" / "security.md").read_text("utf-8")))
    assert named and not named - set(re.findall(r"def (test_\w+)", sources))


def test_every_link_between_pages_leads_to_a_file_and_a_heading():
    broken = []
    patterns = ["*.md", "docs/*.md", "protocols/*.md", "sim/*.md"]
    for page in [page for pattern in patterns for page in ROOT.glob(pattern)]:
        for name, anchor in re.findall(
            r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
        ):
            target = page.parent / (name or page.name)
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
