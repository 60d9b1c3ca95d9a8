"""Model-checks the inbox, credits, closing and failover with spin. Each model's first comment explains its variants."""
import shutil
import tempfile

from command import SOURCE, CommandTest, needs_plain_build, run


@needs_plain_build
class ModelTest(CommandTest):
    model: str

    def search(self, *definitions, optimisation="-O0"):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(SOURCE / "tests/model" / self.model, scratch)
            self.assert_succeeds(run(["spin", "-a", *(f"-D{each}" for each in definitions), self.model], cwd=scratch))
            self.assert_succeeds(run(["gcc", optimisation, "-DSAFETY", "-o", "pan", "pan.c"], cwd=scratch))
            return run(["./pan", "-m200000", "-w21"], cwd=scratch).stdout  # the depth limit, and the hash table's size

    def assert_holds(self, *definitions, **more):
        report = self.search(*definitions, **more)
        self.assertIn("errors: 0", report)
        self.assertNotRegex(report, "not completed|too small")

    def assert_violates(self, assertion, *definitions):
        with self.subTest(definitions):
            self.assertRegex(self.search(*definitions), f"assertion violated.*({assertion})")


class Inbox(ModelTest):
    model = "inbox.pml"

    def test_the_design_holds_in_every_interleaving(self):
        self.assert_holds()

    def test_the_checker_finds_each_broken_variant(self):
        self.assert_violates("ran==accepted", "PLAIN_GATE")
        self.assert_violates("ran==accepted|stopp|destroyed", "PLAIN_SLEEP")
        self.assert_violates("completions==0", "NO_SECOND_LOOK")
        self.assert_violates("in_source|destroyed", "EARLY_REMOVE")


class Credits(ModelTest):
    model = "credits.pml"
    GROWING = ("CLIENT_LIMIT=4", "SERVER_LIMIT=1")  # growth on both sides has too many states for every run
    NO_RECEIVE = r"receives\[.*>0"
    NO_CREDIT = r"credits\[.*>0"

    def test_the_design_holds_in_every_interleaving(self):
        self.assert_holds()

    def test_five_spares_are_enough_while_a_window_grows(self):
        self.assert_holds("SPARES=5", *self.GROWING, optimisation="-O1")

    def test_four_spares_are_too_few(self):
        self.assert_violates(self.NO_RECEIVE, "SPARES=4")

    def test_the_checker_finds_each_broken_variant(self):
        self.assert_violates(self.NO_RECEIVE, "EARLY_GRANT", *self.GROWING)
        self.assert_violates(self.NO_RECEIVE, "MANY_PINGS")
        self.assert_violates(self.NO_RECEIVE, "GROW_WITHOUT_POST", "CLIENT_LIMIT=6", "SERVER_LIMIT=1")
        self.assert_violates("credits.*<=window", "GRANT_EARNS_CREDIT")
        self.assert_violates(self.NO_CREDIT, "GRANT_NEEDS_CREDIT")
        self.assert_violates(self.NO_CREDIT, "BACKLOG_FORGETS")


class Closing(ModelTest):
    model = "closing.pml"
    ONE_WAY = ("MESSAGES_1=0",)
    LOST_MESSAGE = "delivered==.*accepted"
    NEEDLESS_ERROR = r"someone_aborted\)? \(at"
    WAITS_FOR_EVER = "phase=="

    def test_the_design_holds_in_every_interleaving(self):
        self.assert_holds(optimisation="-O1")

    def test_the_checker_finds_each_broken_variant(self):
        self.assert_violates(self.LOST_MESSAGE, "END_OVERTAKES")
        self.assert_violates(self.LOST_MESSAGE, "END_IS_ENOUGH")
        self.assert_violates(self.NEEDLESS_ERROR, "EARLY_HANG_UP")
        self.assert_violates(self.NEEDLESS_ERROR, "NO_FLUSH")
        self.assert_violates(self.WAITS_FOR_EVER, "PAUSE_HOLDS")
        self.assert_violates(self.LOST_MESSAGE, "LATE_ABORT_ERROR", "ABORT_IN_HANDLER", *self.ONE_WAY)

    def test_message_that_reaches_no_handler_is_reported_to_its_sender(self):
        self.assert_holds("ABANDON", "MESSAGES_0=1", optimisation="-O1")
        self.assert_violates(self.LOST_MESSAGE, "END_SEEN_AFTER_DROP", "ABANDON", *self.ONE_WAY)

    def test_abort_in_a_handler_is_reported_if_it_drops_messages(self):
        self.assert_holds("ABORT_IN_HANDLER", *self.ONE_WAY)


class Failover(ModelTest):
    model = "failover.pml"

    def test_the_design_holds_in_every_interleaving(self):
        self.assert_holds()
        self.assert_holds("MESSAGES")

    def test_the_checker_finds_each_broken_variant(self):
        self.assert_violates("has_noticed", "NO_WAIT")
        self.assert_violates("placed==|has_noticed", "NO_RECEIPT")
        for variant in ("NO_WAIT", "NO_RECEIPT", "EARLY_COUNT"):
            self.assert_violates("delivered", variant, "MESSAGES")
