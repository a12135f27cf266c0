import re

from scripts.key_reference import page
from tests.support.commands import ROOT


def test_the_reference_of_keys_is_that_of_the_schema():
    assert (ROOT / "docs/keys.md").read_text() == page(), "run `make docs`"


def test_the_guide_shows_the_family_as_it_is():
    source = (ROOT / "hdtrain/families/phi3.py").read_text()
    assert source in (ROOT / "docs/adding-a-family.md").read_text() and source.count("\n") <= 80


def test_links_between_pages_lead_somewhere():
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text()):
            target = path.parent / name if name else path
            assert target.exists(), (path, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
