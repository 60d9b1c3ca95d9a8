"""Keeps the manual in step with the code."""
import re
import unittest

from command import SOURCE

PAGES = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]


def squeezed(text):
    return " ".join(text.split())


class Docs(unittest.TestCase):
    def test_every_cpp_block_is_quoted_from_an_example_that_is_compiled(self):
        examples = [squeezed(path.read_text()) for path in SOURCE.glob("examples/**/*") if path.suffix in (".h", ".cc")]
        blocks = [block for page in PAGES for block in re.findall(r"```cpp\n(.*?)```", page.read_text(), re.S)]
        self.assertTrue(blocks)
        for block in blocks:
            self.assertTrue(any(squeezed(block) in example for example in examples), block)

    def test_every_flag_is_documented(self):
        flags = re.findall(r"DEFINE_\w+\((\w+)", (SOURCE / "transport/flags/flags.cc").read_text())
        documented = re.findall(r"^\| `--(urma_\w+)`", (SOURCE / "docs/flags.md").read_text(), re.M)
        self.assertEqual(sorted(flags), sorted(documented))

    def test_every_link_leads_to_a_file(self):
        for page in PAGES:
            for target in re.findall(r"[^[]]\((?!http)([\w./-]+)[)#]", page.read_text()):
                self.assertTrue((page.parent / target).exists(), f"{page.name}: {target}")
