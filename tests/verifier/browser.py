"""Checks that the page and the report share."""

from pathlib import Path

from tests.support import missing

AXE = Path(__file__).parents[2] / ".tools" / "node_modules" / "axe-core" / "axe.min.js"
WCAG_22_AA = ["wcag2a", "wcag2aa", "wcag21a", "wcag21aa", "wcag22aa"]


def assert_accessible(page):
    if not AXE.exists():
        missing("axe-core, which .ci/run installs")
    page.evaluate(AXE.read_text("utf-8"))
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        outcome = page.evaluate("tags => axe.run({runOnly: tags})", WCAG_22_AA)
        assert outcome["passes"]
        assert [(each["id"], each["nodes"][0]["html"][:200]) for each in outcome["violations"]] == [], scheme
