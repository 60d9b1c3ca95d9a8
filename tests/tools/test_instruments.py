"""The launcher's strict mode, trace, faults, chaos, machines and copy paths, on programs that know nothing of them."""
import pathlib
import re
import tempfile

from command import BIN, CQPOLL, CommandTest, on_mock, run

CARELESS = BIN / "careless"
PERF = (CQPOLL, "perf", "--seconds=0.1", "--verify", "--urma_backend=verbs")


def launch(options, *command):
    return run(on_mock(*command, options=options.split()))


class Instruments(CommandTest):
    def assert_ends(self, result, status, pattern):
        self.assertEqual(result.returncode, status, result.stderr)
        self.assertRegex(result.stderr, pattern)

    def test_strict_fails_a_program_that_succeeded_even_if_a_child_did_the_misuse(self):
        result = launch("--strict", "sh", "-c", f"{CARELESS} double-free; exit 0")
        self.assert_ends(result, 1, r"misuse: ibv_dealloc_pd on PD \d+: it has been destroyed")
        self.assert_ends(launch("--strict", "sh", "-c", f"{CARELESS} double-free; exit 9"), 9, "1 misuse")

    def test_strict_only_warns_of_leaks_and_is_silent_about_a_clean_program(self):
        self.assert_ends(launch("--strict", CARELESS, "leak"), 0, "warning: .* never destroyed.*1 context, 1 PD")
        self.assert_ends(launch("--strict", CARELESS), 0, "^$")
        self.assert_ends(launch("", CARELESS, "leak"), 0, "^$")

    def test_exit_hook_catches_a_call_that_comes_after_it(self):
        self.assert_ends(launch("--strict", CARELESS, "late-call"), 0, "^.*warning: ibv_close_device")
        self.assert_ends(launch("--strict --fault=exithook", CARELESS, "late-call"), 1, "provider's exit handler")

    def test_trace_shows_calls_and_completions(self):
        self.assert_ends(launch("--trace", BIN / "lost_wakeup"), 0,
                         r"(?s)ibv_create_qp on PD \d+ makes (QP 0x\w+).*ibv_modify_qp on \1 to RTS.*"
                         r"ibv_post_send on \1 \[wr_id 0, 0 bytes, WRITE, signalled].*ibv_poll_cq .*\1, SUCCESS")

    def test_fault_fires_or_is_reported(self):
        self.assert_ends(launch("--fault=fail:alloc_pd", CARELESS), 3, "^$")
        self.assert_ends(launch("--fault=fail:alloc_pd,nth=2", CARELESS), 0, "'fail:alloc_pd,nth=2' never fired")

    def test_each_fault_ends_perf_with_its_cause(self):
        for fault, words in (("status:REM_OP_ERR,nth=50", "remote operation error"),
                             ("blackhole,nth=50", "retry counter exceeded|has been silent|confirmed nothing"),
                             ("flap,nth=50,for=100s", "on this host is down|confirmed nothing"),
                             ("remove,nth=50", "catastrophic|ibv_post|died or aborted|confirmed nothing"),
                             ("memlock:64K", "ulimit -l|Cannot allocate memory")):
            with self.subTest(fault):
                result = launch(f"--fault={fault}", *PERF, "--seconds=30", "--urma_peer_timeout_ms=2000")
                self.assert_ends(result, 1, words)
                self.assertNotIn("never fired", result.stderr)

    def test_bad_option_runs_nothing(self):
        for option, words in (("--fault=flop", "(?s)not a kind of fault.*fail:VERB"), ("--chaos=x", "whole number"),
                              ("--copy=fast", "auto, kernel or agent"), ("--machine=/no/such", "No such file"),
                              ("--machine=/", "Is a directory"), ("--machine=/dev/zero", "larger than 1 MiB")):
            with self.subTest(option):
                result = launch(option, "echo", "ran")
                self.assert_ends(result, 2, words)
                self.assertEqual(result.stdout, "")

    def test_seed_fixes_which_requests_are_deferred(self):
        def deferrals(seed):
            result = launch(f"--chaos={seed} --trace", BIN / "conformance_test", "--gtest_filter=Posting.Queues*")
            self.assert_succeeds(result)
            return re.findall("chaos defers.*", result.stderr)

        self.assertTrue(deferrals(1) == deferrals(1) != deferrals(2))

    def test_perf_is_clean_under_strict_chaos(self):
        for flags in ([], ["--urma_spin_us=0", "--size=100K"], ["--urma_use_polling", "--pattern=stream"]):
            with self.subTest(flags):
                self.assert_ends(launch("--strict --chaos=7", *PERF, *flags), 0, r"\A(?!(?s:.*)cqpoll mock)")

    def test_transport_finds_the_one_usable_port_of_a_described_machine(self):
        with tempfile.TemporaryDirectory() as scratch:
            machine = pathlib.Path(scratch, "machine.ini")
            machine.write_text("[device a]\nopenable=no\n[device b]\n[port 1]\nstate=down\n"
                               "[device c]\n[port 1]\nstate=down\n[port 2]\nlink_layer=infiniband\nmtu=1024\n")
            self.assertIn('"device":"c"', self.assert_succeeds(launch(f"--machine={machine}", *PERF, "--json")))

    def test_refused_kernel_copies_take_the_slow_path_and_say_so(self):
        sandbox = BIN / "without_cross_process_copies"
        suite = (BIN / "conformance_test", "--gtest_filter=TwoProcesses.*:KilledPeer.*-*.StoppedPeerIs*")
        self.assert_ends(launch("", sandbox, *suite), 0, "the kernel refuses cross-process copies")
        self.assert_ends(launch("", sandbox, *PERF, "--size=1M", "--urma_buffer_size=262144"), 0, r"\(slower\)")

    def test_lost_wake_up_passes_by_luck_and_fails_when_the_window_is_held_open(self):
        self.assert_succeeds(launch("", BIN / "lost_wakeup"))
        self.assert_ends(launch("--fault=delay:300ms --fault=delay:1s,call=req_notify_cq", BIN / "lost_wakeup"), 1,
                         "slept through")
