"""rdma-core's own test suite, from Debian's packages, on the mock. The list beside this file holds every outcome."""
import gzip
import pathlib
import re
import tempfile

from command import CommandTest, on_mock, run

SUITE = pathlib.Path("/usr/share/doc/rdma-core/tests")
EXPECTED = pathlib.Path(__file__).with_name("pyverbs_outcomes.txt")
VENDORS = re.compile("test_(mlx5|efa|cuda)")

# The suite reads its options from the command line when it is imported.
RUNNER = """
import sys, unittest
modules = sys.argv[1:]
sys.argv[1:] = ["--dev", "mock0", "--gid", "1"]
sys.path.append("tests")
import args_parser
args_parser.parser.parse_args()
suite = unittest.defaultTestLoader.loadTestsFromNames(modules)
names = {test.id() for module in suite for case in module for test in case}
result = unittest.TextTestRunner().run(suite)
skipped = {test.id() for test, _ in result.skipped}
for name in sorted(names):
    print("skip" if name in skipped else "pass", name.removeprefix("tests."))
sys.exit(not result.wasSuccessful())
"""


class Pyverbs(CommandTest):
    maxDiff = None

    def test_nothing_fails_and_the_same_tests_pass(self):
        self.assertTrue(SUITE.is_dir(), "dpkg has left out rdma-core's documents, which hold its tests")
        with tempfile.TemporaryDirectory() as scratch:
            copy = pathlib.Path(scratch, "tests")
            copy.mkdir()
            for file in SUITE.glob("*.py*"):
                source = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
                (copy / file.name.removesuffix(".gz")).write_bytes(b"" if file.stem == "__init__" else source)
            modules = sorted(f"tests.{file.stem}" for file in copy.glob("test_*.py") if not VENDORS.match(file.name))
            report = self.assert_succeeds(run(on_mock("/usr/bin/python3", "-c", RUNNER, *modules), cwd=scratch))
        self.assertEqual(re.findall("^(?:pass|skip) .*", report, re.M), EXPECTED.read_text().splitlines())
