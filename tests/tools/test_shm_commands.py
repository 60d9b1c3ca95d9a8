"""The commands on shared memory, with no mock."""
import contextlib
import json
import os
import tempfile

from command import CQPOLL, CommandTest, run, started

SHM = "--urma_backend=shm"


@contextlib.contextmanager
def listener(*flags):
    with started([CQPOLL, "perf", "--listen=127.0.0.1:0", *flags]) as server:
        yield next(line for line in server.stderr if "listening on" in line).split()[-1]


class Shm(CommandTest):
    def test_perf_checks_every_byte_and_leaves_no_file(self):
        with tempfile.TemporaryDirectory() as directory:
            for pattern in ("echo", "stream"):
                command = [CQPOLL, "perf", SHM, f"--urma_shm_directory={directory}", f"--pattern={pattern}", "--verify",
                           "--size=0,108,109,5000,3M", "--connections=10", "--seconds=0.02", "--json"]
                results = list(map(json.loads, self.assert_succeeds(run(command)).splitlines()))
                self.assertEqual([(each["backend"], each["errors"]) for each in results], [("shm", 0)] * 5)
            self.assertEqual(os.listdir(directory), [])

    def test_doctor_is_content_without_a_device_and_tries_a_peer(self):
        with listener("--urma_backend=shm,tcp") as address:
            report = json.loads(self.assert_succeeds(run([CQPOLL, "doctor", "--json", SHM, f"--peer={address}"])))
        self.assertEqual((report["choice"]["backend"], report["shm_self_test"]), ("shm", "passed"))
        self.assertEqual([path["small"] for path in report["peer"]["paths"]], ["passed"])

        with listener("--urma_backend=tcp") as address:
            result = run([CQPOLL, "doctor", SHM, f"--peer={address}"])
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stdout, "no shared memory can be had .* set to use TCP only")

    def test_bad_settings_name_their_remedy(self):
        for flag, words in (("--urma_shm_users=0, root", "`id -u NAME`"), ("--urma_shm_users=-1", "numeric user ids"),
                            ("--urma_shm_in_place_mb=1025", "from 0 to 1024"),
                            ("--urma_shm_directory=/no/such", "a directory that both sides may write to")):
            with self.subTest(flag=flag):
                self.assert_fails_in_one_line(run([CQPOLL, "perf", SHM, flag]), words)
