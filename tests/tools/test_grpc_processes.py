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


def read_head(client):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := client.recv(1)):
        head += byte
    return head


def relay(client, address, first_bytes=b""):
    with socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as server:
        server.sendall(first_bytes)
        with contextlib.suppress(ConnectionError):
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (server if ready is client else client).sendall(data)


def be_http_proxy(listener):
    with listener.accept()[0] as client:
        address = read_head(client).split()[1].decode()
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        relay(client, address)


def be_front_end(listener, address):
    """Like a server of both HTTP/1 and HTTP/2, it is silent until it has read the head of a request."""
    while True:
        with listener.accept()[0] as client:
            if (head := read_head(client)).startswith(b"PRI * HTTP/2.0"):
                return relay(client, address, head)
            client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")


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
            threading.Thread(target=be_http_proxy, args=[listener], daemon=True).start()
            proxy = f"--proxy=http://127.0.0.1:{listener.getsockname()[1]}"
            with self.running("auto", proxy, "call", address) as client:
                self.assertEqual(ask(client, 100_000), "ok")
                self.assertEqual(ask(server), "has plain")

    def test_moved_client_reaches_a_plain_server_that_also_speaks_http_1(self):
        with self.server("plain") as (_, address), socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=be_front_end, args=[listener, address], daemon=True).start()
            with self.running("auto", "call", f"127.0.0.1:{listener.getsockname()[1]}") as client:
                self.assertEqual(ask(client, "try"), "ok plain")

    def test_default_engine_can_be_shut_down(self):
        self.assert_succeeds(run(on_mock(BIN / "grpc_peer", "--plain", "default",
                                         options=["--strict", "--require-device"])))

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

    def test_living_child_does_not_hide_a_servers_death_from_a_plain_client(self):
        command = [BIN / "grpc_peer", "--urma_backend=tcp", "serve", "127.0.0.1:0"]
        with started(command, stdin=subprocess.PIPE) as server:
            with self.running("plain", "call", server.stdout.readline().strip()) as client:
                self.assertEqual(ask(client, "wait"), "waiting")
                self.assertEqual(ask(server, "fork"), "has plain")
                server.kill()
                self.assertRegex(client.stdout.readline(), "^unavailable: ")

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
        """A child lacks the threads of gRPC and of the caller, so a leak checker would report all that they held."""
        for backend in BACKENDS:
            with self.subTest(backend):
                result = run(peer(backend, "fork"), env={**os.environ, "LSAN_OPTIONS": "detect_leaks=0"})
                self.assertEqual(self.assert_succeeds(result), f"has {backend} {backend}\n")
