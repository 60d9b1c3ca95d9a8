"""Other people's frameworks between two processes, on each back end."""
import contextlib
import os
import signal
import subprocess

from command import BIN, PATIENCE, CommandTest, children_of, on_mock, started


def framework(name, backend, *arguments):
    return on_mock(BIN / "framework", f"--urma_backend={backend}", name, *arguments,
                   options=["--strict", f"--fabric=frameworks-{os.getpid()}"])


@contextlib.contextmanager
def server_until_killed(name, backend, address):
    with started(framework(name, backend, "serve", address)) as launcher:
        yield launcher.stdout.readline().strip()
        os.kill(children_of(launcher.pid)[0], signal.SIGKILL)
        launcher.wait(PATIENCE)


def call(client, size):
    print(size, file=client.stdin, flush=True)
    return client.stdout.readline().strip()


class Frameworks(CommandTest):
    def check(self, name, backend):
        with contextlib.ExitStack() as stack:
            with server_until_killed(name, backend, "127.0.0.1:0") as address:
                client = stack.enter_context(started(framework(name, backend, "call", address), stdin=subprocess.PIPE))
                self.assertEqual([call(client, size) for size in (64, 700_000, 0, 1)], ["same"] * 4)
            for _ in range(2):
                self.assertRegex(call(client, 64), "^failed: ")
            with server_until_killed(name, backend, address):
                self.assertEqual([call(client, size) for size in (64, 100_000)], ["same"] * 2)
                _, complaints = client.communicate(timeout=PATIENCE)
                self.assertEqual(client.returncode, 0, complaints)

    def test_client_carries_on_after_its_server_is_killed_and_started_again(self):
        for name in ("http", "websocket", "ssl", "protobuf", "thrift"):
            for backend in ("verbs", "urma", "shm", "tcp"):
                with self.subTest(name=name, backend=backend):
                    self.check(name, backend)
