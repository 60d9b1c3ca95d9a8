"""gRPC between processes, of which some have not moved to cqpoll, and some die."""
import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import threading

from command import BIN, PATIENCE, CommandTest, children_of, on_mock, run, started

BACKENDS = ("verbs", "urma", "shm", "tcp")
GRPCURL = os.environ.get("CQPOLL_GRPCURL", "grpcurl")
for name in ("grpc_proxy", "https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY", "no_proxy", "no_grpc_proxy"):
    os.environ.pop(name, None)


def peer(backend, *arguments):
    flags = ["--plain"] if backend == "plain" else [f"--urma_backend={backend}", "--urma_peer_timeout_ms=2000"]
    return on_mock(BIN / "grpc_peer", *flags, *arguments, options=["--strict", f"--fabric=grpc-{os.getpid()}"])


def ask(process, line=""):
    print(line, file=process.stdin, flush=True)
    return process.stdout.readline().strip()


def pass_on_one_tunnel(listener):
    """An HTTP proxy that serves one CONNECT to loopback."""
    with listener.accept()[0] as client:
        request = b""
        while not request.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
            request += byte
        with socket.create_connection(("127.0.0.1", int(request.split()[1].split(b":")[1]))) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with contextlib.suppress(ConnectionError):
                while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                    (server if ready is client else client).sendall(data)


class GrpcProcesses(CommandTest):
    @contextlib.contextmanager
    def running(self, backend, *arguments, is_killed=False):
        """At the end of its input, the process must exit cleanly."""
        with started(peer(backend, *arguments), stdin=subprocess.PIPE) as process:
            yield process
            if is_killed:
                os.kill(children_of(process.pid)[0], signal.SIGKILL)
            _, complaints = process.communicate(timeout=PATIENCE)
            self.assertEqual(process.returncode == 0, not is_killed, complaints)

    @contextlib.contextmanager
    def server(self, backend, address="127.0.0.1:0", is_killed=False):
        with self.running(backend, "serve", address, is_killed=is_killed) as process:
            yield process, process.stdout.readline().strip()

    def test_example_runs_on_every_back_end(self):
        for backend in BACKENDS:
            output = self.assert_succeeds(run(on_mock(BIN / "example_grpc_echo", f"--urma_backend={backend}",
                                                      options=["--strict"])))
            self.assertEqual(output, f"hello over {backend}\n")

    def test_one_port_serves_plain_and_moved_processes(self):
        with self.server("auto") as (server, address), self.running("plain", "call", address) as plain, \
                self.running("auto", "call", address) as moved:
            self.assertEqual(ask(plain, 700_000), "ok")
            self.assertEqual(ask(moved, 700_000), "ok verbs")
            self.assertEqual(ask(server), "has plain verbs")

    def test_grpcurl_uses_reflection_on_the_shared_port(self):
        if not shutil.which(GRPCURL):
            self.skipTest("grpcurl is not installed")
        with self.server("auto") as (_, address):
            self.assertIn("mirror.Mirror\n", self.assert_succeeds(run([GRPCURL, "-plaintext", address, "list"])))
            reply = run([GRPCURL, "-plaintext", "-d", '{"text": "aGVsbG8="}', address, "mirror.Mirror/Echo"])
            self.assertEqual(json.loads(self.assert_succeeds(reply)), {"text": "aGVsbG8="})

    def test_moved_client_goes_through_an_http_proxy_as_a_plain_one(self):
        with self.server("auto") as (server, address), socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=pass_on_one_tunnel, args=[listener], daemon=True).start()
            proxy = f"--proxy=http://127.0.0.1:{listener.getsockname()[1]}"
            with self.running("auto", proxy, "call", address) as client:
                self.assertEqual(ask(client, 100_000), "ok")
                self.assertEqual(ask(server), "has plain")

    def test_killed_server_gives_unavailable_and_the_client_finds_the_next(self):
        for of_client, of_server in (*zip(BACKENDS, BACKENDS), ("auto", "plain")):
            with self.subTest(of_server), contextlib.ExitStack() as stack:
                with self.server(of_server, is_killed=True) as (_, address):
                    client = stack.enter_context(self.running(of_client, "call", address))
                    self.assertEqual(ask(client, 700_000), f"ok {of_server}")
                    self.assertEqual(ask(client, "wait"), "waiting")
                self.assertRegex(client.stdout.readline(), "^unavailable: .*cqpoll: ")
                self.assertRegex(ask(client, "try"), "^unavailable: ")
                with self.server(of_server, address):
                    self.assertEqual(ask(client, 64), f"ok {of_server}")

    def test_frozen_server_gives_unavailable_without_keepalive(self):
        """The servers are frozen together, so that the peer timeout passes only twice."""
        with contextlib.ExitStack() as stack:
            clients = {}
            with contextlib.ExitStack() as thaw:
                for backend in BACKENDS:
                    server, address = stack.enter_context(self.server(backend))
                    clients[backend] = stack.enter_context(self.running(backend, "call", address))
                    self.assertEqual(ask(clients[backend], "wait"), "waiting")
                    os.kill(children_of(server.pid)[0], signal.SIGSTOP)
                    thaw.callback(os.kill, children_of(server.pid)[0], signal.SIGCONT)
                for client in clients.values():
                    self.assertRegex(client.stdout.readline(), "^unavailable: .*cqpoll: ")
                    print("try", file=client.stdin, flush=True)
                for client in clients.values():
                    self.assertRegex(client.stdout.readline(), "^unavailable: ")
            for backend, client in clients.items():
                self.assertEqual(ask(client, 64), f"ok {backend}")

    def test_server_with_a_frozen_client_still_shuts_down(self):
        with contextlib.ExitStack() as stack:
            with self.server("verbs") as (_, address):
                client = stack.enter_context(self.running("verbs", "call", address, is_killed=True))
                self.assertEqual(ask(client, "wait"), "waiting")
                os.kill(children_of(client.pid)[0], signal.SIGSTOP)

    def test_exit_during_traffic_keeps_its_status(self):
        for backend in BACKENDS:
            for how in ("main", "statics", "handler"):
                with self.subTest(backend=backend, how=how):
                    result = run(peer(backend, "exit", how))
                    self.assertEqual(result.returncode, 7, result.stderr)

    def test_forked_children_exit_and_leave_the_parents_connection_alone(self):
        for backend in BACKENDS:
            with self.subTest(backend):
                self.assertEqual(self.assert_succeeds(run(peer(backend, "fork"))), f"has {backend} {backend}\n")
