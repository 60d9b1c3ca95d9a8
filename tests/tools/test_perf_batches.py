"""cqpoll perf with the patterns write and read."""
import json

from command import CQPOLL, SOURCE, CommandTest, on_mock, run

RAILS = f"--machine={SOURCE / 'examples/rails.ini'}"


def perf(*flags, options=()):
    return run(on_mock(CQPOLL, "perf", "--seconds=0.05", "--json", *flags, options=["--strict", *options]))


class Batches(CommandTest):
    def test_every_back_end_moves_every_byte(self):
        for backend in ("verbs", "urma", "shm", "tcp"):
            for pattern in ("write", "read"):
                with self.subTest(backend=backend, pattern=pattern):
                    result = json.loads(self.assert_succeeds(perf(
                        f"--urma_backend={backend}", f"--pattern={pattern}", "--pieces=300", "--size=5003", "--depth=2",
                        "--verify")))
                    self.assertEqual((result["backend"], result["errors"]), (backend, 0))
                    self.assertGreaterEqual(result["batches"], 2)
                    self.assertEqual(result["messages"], 300 * result["batches"])
                    self.assertEqual(result["emulated"], result["batches"] if backend in ("shm", "tcp") else 0)

    def test_rail_that_is_cut_off_in_mid_batch_costs_no_error(self):
        result = json.loads(self.assert_succeeds(perf(
            "--pattern=write", "--pieces=1000", "--size=32K", "--verify", "--urma_device=rail0,rail1",
            "--urma_rail_timeout_ms=200", options=[RAILS, "--fault=blackhole:rail0,nth=400"])))
        self.assertEqual((result["errors"], result["batches"]), (0, 1))
        self.assertGreater(result["rail_failures"], 0)

    def test_bad_settings_are_refused_with_the_remedy(self):
        for flags, words in ((["--pieces=4"], "--pattern=write"), (["--pattern=read", "--pieces=0"], "from 1 to"),
                             (["--pattern=write", "--rate=10"], "--rate needs"),
                             (["--pattern=write", "--size=0"], "from 1 byte"),
                             (["--pattern=write", "--size=1024M", "--pieces=100"], "64 GiB")):
            with self.subTest(flags):
                self.assert_fails_in_one_line(perf(*flags), words)

    def test_forbidden_emulation_is_an_error(self):
        result = perf("--pattern=write", "--urma_backend=tcp", "--urma_allow_emulation=false")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("allow_emulation", result.stderr)
