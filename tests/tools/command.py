"""Runs the built programs as a user would. CTest sets CQPOLL_BIN to their folder."""
import contextlib
import os
import pathlib
import subprocess
import time
import unittest

BIN = pathlib.Path(os.environ["CQPOLL_BIN"])
SOURCE = pathlib.Path(__file__).resolve().parents[2]
CQPOLL = str(BIN / "cqpoll")
PATIENCE = 120  # only guards against a hang

needs_plain_build = unittest.skipIf(os.environ.get("CQPOLL_SANITIZE"), "others' programs cannot load a sanitized mock")


def on_mock(*command, options=()):
    return [CQPOLL, "mock", *options, "--", *map(str, command)]


def run(command, **more):
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False, **more)


@contextlib.contextmanager
def started(command, **more):
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **more) as process:
        try:
            yield process
        finally:
            process.kill()


needs_namespaces = unittest.skipIf(
    run(["unshare", "-rmnpf", "mount", "-t", "tmpfs", "none", "/sys/fs/cgroup"]).returncode != 0,
    "this user may not make namespaces")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("waited in vain")
        time.sleep(0.005)
    return result


def children_of(pid):
    return [int(child) for child in pathlib.Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def is_gone(pid):
    try:
        return pathlib.Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class CommandTest(unittest.TestCase):
    def assert_succeeds(self, result):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        return result.stdout

    def assert_fails_in_one_line(self, result, words):
        self.assertGreater(result.returncode, 0, result.stderr)
        self.assertEqual(result.stdout, "")
        self.assertEqual(len(result.stderr.splitlines()), 1, result.stderr)
        self.assertIn(words, result.stderr)
