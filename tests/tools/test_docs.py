"""Keeps the manual in step with the code."""
import re
import unittest

from command import SOURCE

PAGES = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]
UNIT_SHIFTS = {"KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40}


def squeezed(text):
    return " ".join(text.split())


def prose_of(page):
    """The page without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links_of(page):
    """Yields (file, anchor) for each link into the repository. The anchor may be empty."""
    prose = re.sub(r"`[^`\n]*`", "", prose_of(page))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / path if path else page), anchor


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def defined_defaults():
    """Maps each flag in flags.cc to its default, as text. Numbers are given in decimal."""
    (source,) = SOURCE.glob("transport/**/flags.cc")
    defaults = {}
    for name, value in re.findall(r'DEFINE_\w+\(\s*(\w+),\s*("[^"]*"|[^,]+),', source.read_text()):
        number = re.fullmatch(r"(-?\d+)(?: << (\d+))?", value.replace("'", ""))
        defaults[name] = str(int(number[1]) << int(number[2] or 0)) if number else value.strip('"')
    return defaults


def documented_defaults():
    """Lists (flag, default) for each --urma_* row of flags.md. Sizes such as 16 MiB are given in bytes."""
    defaults = []
    for name, value in re.findall(r"^\| `--(urma_\w+)` \| *(.*?) *\|", (SOURCE / "docs/flags.md").read_text(), re.M):
        size = re.fullmatch(r"(\d+) ([KMGT]iB)", value)
        defaults.append((name, str(int(size[1]) << UNIT_SHIFTS[size[2]]) if size else value))
    return defaults


class Docs(unittest.TestCase):
    def test_every_cpp_block_is_quoted_from_an_example_that_is_compiled(self):
        examples = [squeezed(path.read_text()) for path in SOURCE.glob("examples/**/*") if path.suffix in (".h", ".cc")]
        blocks = [block for page in PAGES for block in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.S)]
        self.assertTrue(blocks)
        for block in blocks:
            self.assertTrue(any(squeezed(block) in example for example in examples), block)

    def test_every_flag_is_documented_once_with_its_default(self):
        self.assertTrue(defined_defaults())
        self.assertCountEqual(defined_defaults().items(), documented_defaults())

    def test_every_link_leads_to_a_file(self):
        for page in PAGES:
            for target, _ in links_of(page):
                self.assertTrue(target.exists(), f"{page.name}: {target}")

    def test_every_anchor_names_a_heading(self):
        links = [(page, target, anchor) for page in PAGES for target, anchor in links_of(page) if anchor]
        self.assertTrue(links)
        for page, target, anchor in links:
            self.assertIn(anchor, anchors_of(target), f"{page.name} links to {target.name}")
