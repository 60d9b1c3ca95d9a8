import json
import pathlib
import tempfile

from command import CQPOLL, CommandTest, on_mock, run


class CommandLine(CommandTest):
    def perf_with(self, content, *more):
        with tempfile.TemporaryDirectory() as scratch:
            file = pathlib.Path(scratch, "my flags")
            file.write_bytes(content.replace(b"SELF", bytes(file)))
            return run(on_mock(CQPOLL, "perf", "--seconds=0.02", "--json", f"--flagfile={file}", *more))

    def test_each_help_lists_only_its_own_flags(self):
        for command, own, foreign in [("perf", "--pattern", "--chaos"), ("doctor", "--urma_device", "--pattern"),
                                      ("mock", "--chaos", "--urma_device")]:
            with self.subTest(command):
                text = self.assert_succeeds(run([CQPOLL, command, "--help"]))
                self.assertIn(own, text)
                self.assertNotRegex(text, f"{foreign}|logtostderr")
                self.assertEqual(run([CQPOLL, "help", command]).stdout, text)
                self.assertEqual(run([CQPOLL, command, "--version"]).stdout, run([CQPOLL, "--version"]).stdout)
                self.assert_fails_in_one_line(run([CQPOLL, command, foreign + "=1"]), "is not an option")

    def test_usage_lists_the_commands_and_is_an_error_unless_asked_for(self):
        usage = self.assert_succeeds(run([CQPOLL, "--help"]))
        for command in ("doctor", "mock", "perf"):
            self.assertIn(f"\n  {command} ", usage)
        unasked = run([CQPOLL])
        self.assertEqual((unasked.returncode, unasked.stdout, unasked.stderr), (2, "", usage))

    def test_a_slip_gets_a_suggestion(self):
        for words, hint in [(["docter"], "mean doctor?"), (["pref"], "mean perf?"), (["banana"], "choose from"),
                            (["perf", "--secnds=1"], "mean --seconds?"), (["mock", "--stirct"], "mean --strict?"),
                            (["doctor", "--backend=tcp"], "mean --urma_backend?"),
                            (["perf", "--size"], "needs a value"),
                            (["perf", "--verify=maybe"], "true or false"), (["perf", "--size=1.5K"], "such as 64")]:
            with self.subTest(words):
                self.assert_fails_in_one_line(run([CQPOLL, *words]), hint)

    def test_flag_file_reads_the_same_however_it_was_saved(self):
        for content in [b"--size=4K\n--urma_backend=tcp\n--urma_buffer_size=16K\n",
                        b"\xef\xbb\xbf--size=4096\r\n\r\n--urma_backend=tcp\r\n", b"--size=4k\r--urma_backend=tcp",
                        b"# mine\n  --size = 4 KiB \t# a page\n--urma-backend \"tcp\"\xc2\xa0\n--noverify"]:
            with self.subTest(content):
                result = json.loads(self.assert_succeeds(self.perf_with(content)))
                self.assertEqual((result["size"], result["backend"]), (4096, "tcp"))
        self.assertEqual(json.loads(self.perf_with(b"--size=1", "--size", "2").stdout)["size"], 2)

    def test_bad_flag_file_names_the_line_and_the_cause(self):
        for content, words in [(b"\n--sise=1", "line 2: '--sise' is not an option; did you mean --size?"),
                               (b"size=1", "--name=value"), ("--size=1".encode("utf-16"), "save it as UTF-8"),
                               (b"--flagfile=SELF", "name itself"), (b"--flagfile=SELF.no", "No such file"),
                               (b"--flagfile=/", "cannot be read"), (b"#" * 2**21, "above 1 MiB")]:
            with self.subTest(words):
                self.assert_fails_in_one_line(self.perf_with(content), words)

    def test_log_is_quiet_unless_asked_and_then_limited(self):
        quiet = self.perf_with(b"--urma_poller_cpus=none")
        self.assertEqual(quiet.stderr, "")
        told = self.perf_with(b"--v=1\n--idle_connections=450\n--urma_spin_us=0").stderr
        self.assertRegex(told, r"the connection with 127\.0\.0\.1:\d+ is open, on mock0")
        self.assertLess(len(told.splitlines()), 900)
