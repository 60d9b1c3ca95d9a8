import os
import pathlib
import signal
import socket
import sys
import tempfile

from command import (CQPOLL, PATIENCE, CommandTest, children_of, is_gone, needs_plain_build, on_mock, run, started,
                     wait_until)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    tables = [pathlib.Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [row.split() for table in tables if table.exists() for row in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


class Launcher(CommandTest):
    def test_passes_on_the_exit_status(self):
        self.assertEqual(run(on_mock("sh", "-c", "exit 7")).returncode, 7)
        self.assertEqual(run(on_mock("sh", "-c", "kill -USR1 $$")).returncode, -signal.SIGUSR1)

    def test_passes_on_signals(self):
        with started(on_mock("sh", "-c", "trap 'exit 5' TERM; echo ready; while :; do sleep 0.01; done")) as launcher:
            launcher.stdout.readline()
            launcher.terminate()
            self.assertEqual(launcher.wait(PATIENCE), 5)

    def test_leaves_nothing_behind_when_killed(self):
        name = f"killed-{os.getpid()}"
        with tempfile.TemporaryDirectory() as scratch:
            command = on_mock(CQPOLL, "perf", "--seconds=100", options=[f"--fabric={name}"])
            with started(command, cwd=scratch, env={**os.environ, "TMPDIR": scratch}) as launcher:
                [client] = wait_until(lambda: children_of(launcher.pid))
                [server] = wait_until(lambda: children_of(client))
                wait_until(lambda: "cqpoll-mock-fabric" in pathlib.Path(f"/proc/{server}/maps").read_text())
                self.assertIn(name, pathlib.Path("/proc/net/unix").read_text())
                self.assertNotEqual(os.listdir(scratch), [])
                launcher.kill()
                wait_until(lambda: is_gone(client) and is_gone(server))
            wait_until(lambda: os.listdir(scratch) == [])  # another process removes the sysfs tree
        self.assertNotIn(name, pathlib.Path("/proc/net/unix").read_text())
        self.assertEqual(list(pathlib.Path("/dev/shm").glob("*cqpoll*")), [])

    def test_reaches_a_grandchild_whose_parent_closed_all_descriptors(self):
        script = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], close_fds=True))"
        self.assert_succeeds(run(on_mock(sys.executable, "-c", script, CQPOLL, "perf", "--seconds=0.05")))

    def test_says_when_no_device_was_opened_and_can_fail_for_it(self):
        for options, status in [([], 0), (["--require-device"], 1)]:
            result = run(on_mock(CQPOLL, "perf", "--seconds=0.05", "--urma_backend=tcp", options=options))
            self.assertEqual(result.returncode, status)
            self.assertIn("no process opened a mock device", result.stderr)
        failed = run(on_mock("sh", "-c", "exit 7", options=["--require-device"]))
        self.assert_fails_in_one_line(failed, "no process opened a mock device")
        self.assertEqual(failed.returncode, 7)
        for backend in ("verbs", "urma"):
            command = f"{CQPOLL} perf --seconds=0.05 --urma_backend={backend}; true"
            result = run(on_mock("sh", "-c", command, options=["--require-device"]))
            self.assertEqual((result.returncode, result.stderr), (0, ""))

    def test_misuse_gets_one_line(self):
        self.assert_fails_in_one_line(run([CQPOLL, "mock"]), "no command")
        self.assert_fails_in_one_line(run(on_mock("true", options=["--fabrik=a"])), "'--fabrik=a' is not an option")
        self.assert_fails_in_one_line(run([CQPOLL, "mock", "--fabric=", "--", "true"]), "needs a value")
        self.assert_fails_in_one_line(run([CQPOLL, "prf"]), "not a command")
        missing = run(on_mock("/no/such/program"))
        self.assert_fails_in_one_line(missing, "cannot run '/no/such/program'")
        self.assertEqual(missing.returncode, 127)


@needs_plain_build
class UnmodifiedPrograms(CommandTest):
    def test_ibv_devinfo(self):
        output = self.assert_succeeds(run(on_mock("ibv_devinfo", "-v")))
        for expected in ("mock0", "PORT_ACTIVE", "Ethernet", "fe80:", "::ffff:127.0.0.1, RoCE v2"):
            self.assertIn(expected, output)

    def test_ibv_rc_pingpong(self):
        for extra in ([], ["-e"]):
            port = free_port()
            command = on_mock("ibv_rc_pingpong", "-g", 1, "-c", "-n", 200, "-p", port, *extra,
                              options=[f"--fabric=pingpong-{port}"])
            with self.subTest(extra), started(command) as server:
                wait_until(lambda: is_listening(port))
                self.assertIn("200 iters", self.assert_succeeds(run(command + ["127.0.0.1"])))
                self.assertNotIn("invalid data", server.communicate(timeout=PATIENCE)[0])
                self.assertEqual(server.returncode, 0)
