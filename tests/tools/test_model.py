"""Model-checks the gate and the sleep protocol with spin."""
import shutil
import tempfile

from command import SOURCE, CommandTest, needs_plain_build, run


@needs_plain_build
class Model(CommandTest):
    def check(self, *variant):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(SOURCE / "tests/model/inbox.pml", scratch)
            self.assert_succeeds(run(["spin", "-a", *variant, "inbox.pml"], cwd=scratch))
            self.assert_succeeds(run(["gcc", "-DSAFETY", "-o", "pan", "pan.c"], cwd=scratch))
            return run(["./pan"], cwd=scratch).stdout

    def test_the_design_holds_in_every_interleaving(self):
        report = self.check()
        self.assertIn("errors: 0", report)
        self.assertNotRegex(report, "not completed|too small")

    def test_the_checker_finds_each_broken_variant(self):
        for variant, broken in (("PLAIN_GATE", "ran==accepted"), ("PLAIN_SLEEP", "ran==accepted|stopp|destroyed"),
                                ("NO_SECOND_LOOK", "completions==0"), ("EARLY_REMOVE", "in_source|destroyed")):
            with self.subTest(variant):
                self.assertRegex(self.check(f"-D{variant}"), f"assertion violated.*({broken})")
