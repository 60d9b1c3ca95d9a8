import contextlib
import json
import math
import os
import pathlib
import pty
import resource
import select
import signal
import socket
import struct
import subprocess
import time
import unittest

from command import (CQPOLL, PATIENCE, CommandTest, children_of, is_gone, needs_namespaces, on_mock, run, started,
                     wait_until)

MODES = {"polling": "--urma_use_polling", "event": "--urma_spin_us=0", "adaptive": "--urma_spin_us=100"}
SHARED = [f"--fabric=perf-{os.getpid()}"]


def perf(*flags, options=()):
    return on_mock(CQPOLL, "perf", "--seconds=0.2", *flags, options=options)


@contextlib.contextmanager
def listener(*flags):
    with started(perf("--listen=127.0.0.1:0", *flags, options=SHARED)) as launcher:
        address = launcher.stderr.readline().split()[-1]
        yield launcher, f"--connect={address}"


@contextlib.contextmanager
def measuring(*flags, options=()):
    """Starts a long run on a terminal, and yields once the progress line shows that traffic flows."""
    terminal, its_end = pty.openpty()
    command = perf("--seconds=100", "--json", *flags, options=options)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=its_end, text=True) as launcher:
        os.close(its_end)
        try:
            shown = b""
            while b"messages" not in shown:
                shown += os.read(terminal, 100)
            yield launcher
        finally:
            launcher.kill()
            os.close(terminal)


def poller_cpus(pid):
    threads = pathlib.Path(f"/proc/{pid}/task").iterdir()
    tasks = [task for task in threads if (task / "comm").read_text() == "cqpoll/0\n"]
    return set().union(*(os.sched_getaffinity(int(task.name)) for task in tasks))


def address_in(connect_flag):
    return "127.0.0.1", int(connect_flag.rsplit(":", 1)[1])


def relay_and_spoil_replies(client, server):
    with client, server, contextlib.suppress(ConnectionError):
        while chunk := bytearray((source := select.select([client, server], [], [])[0][0]).recv(1 << 16)):
            if source is server and len(chunk) > 1000:
                chunk[500] ^= 1
            (client if source is server else server).sendall(chunk)


def read_hello(source):
    preamble = source.recv(8, socket.MSG_WAITALL)
    return preamble + source.recv(int.from_bytes(preamble[6:], "little"), socket.MSG_WAITALL)


def read_packet(source):
    """Returns the next packet of the TCP back end with its length prefix, or b"" at the end of the stream."""
    prefix = source.recv(4, socket.MSG_WAITALL)
    return prefix and prefix + source.recv(int.from_bytes(prefix, "little"), socket.MSG_WAITALL)


def frames_of(packet):
    """Yields the kind and the length of each frame, as docs/protocol.md defines them."""
    offset = 4 + 8  # the length prefix and the packet header
    while offset < len(packet):
        kind, length = divmod(struct.unpack_from("<I", packet, offset)[0], 1 << 24)
        yield kind, length
        offset += 4 + length


class TimingRelay:
    """Relays an echo run of depth 1 on TCP, and measures that run without the help of `cqpoll perf`."""

    MESSAGE_END, MESSAGE_PART = 1, 2

    def __init__(self, before_reply):
        self.before_reply = before_reply  # called with the number of each reply, before that reply is passed on
        self.began = self.ended = None
        self.requests = []  # when each request had arrived here
        self.replies = []  # when each reply was about to leave here
        self.reply_bytes = 0

    def run(self, client, server):
        self.began = time.monotonic()
        with client, server, contextlib.suppress(ConnectionError):
            for source, target in ((client, server), (server, client)):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                target.sendall(read_hello(source))
            while packet := read_packet(source := select.select([client, server], [], [], PATIENCE)[0][0]):
                for kind, length in frames_of(packet):
                    self.note_request_frame(kind) if source is client else self.note_reply_frame(kind, length)
                (server if source is client else client).sendall(packet)
        self.ended = time.monotonic()
        del self.requests[0]  # the client's first message describes the workload, and gets no reply

    def note_request_frame(self, kind):
        if kind == self.MESSAGE_END:
            self.requests.append(time.monotonic())

    def note_reply_frame(self, kind, length):
        if kind in (self.MESSAGE_END, self.MESSAGE_PART):
            self.reply_bytes += length
        if kind == self.MESSAGE_END:
            self.before_reply(len(self.replies))
            self.replies.append(time.monotonic())

    def round_trip_bounds(self, fraction):
        """Returns the least and the most seconds that the client can have measured for this quantile.

        A round trip includes the time from the request to the reply at the relay. It begins after the previous reply
        and ends before the next request. Both bounds hold however slow the machine is.
        """
        least = [reply - request for request, reply in zip(self.requests, self.replies)]
        most = [end - start for start, end in zip([self.began, *self.replies], [*self.requests[1:], self.ended])]
        rank = math.ceil(fraction * len(self.replies)) - 1
        return sorted(least)[rank], sorted(most)[rank]


class Perf(CommandTest):
    def measure(self, *flags, options=()):
        result = json.loads(self.assert_succeeds(run(perf("--json", *flags, options=options))))
        self.assertEqual(result["errors"], 0)
        self.assertGreater(result["messages"], 0)
        return result

    def test_json_in_every_waiting_mode(self):
        for mode, flag in MODES.items():
            with self.subTest(mode):
                result = self.measure("--verify", flag)
                self.assertEqual([result[key] for key in ("backend", "device", "mode", "size")],
                                 ["verbs", "mock0", mode, 64])
                self.assertGreater(result["rtt_p50_us"], 0)

    def assert_between(self, value, least, most):
        tolerance = 0.005  # the histogram of round trips is exact to 0.2%
        self.assertGreaterEqual(value, least * (1 - tolerance))
        self.assertLessEqual(value, most * (1 + tolerance))

    def test_figures_agree_with_what_a_relay_measures(self):
        def before_reply(number):
            # These delays set the three quantiles far apart: one reply is very slow, and every tenth reply is slow.
            time.sleep(0.2 if number == 1 else 0.02 if number % 10 == 5 else 0)
            # End by count and not by time, because p99 differs from p99.9 only with more than 100 round trips.
            if number == 120:
                client.send_signal(signal.SIGINT)

        relay = TimingRelay(before_reply)
        with listener() as (_, connect), socket.create_server(("127.0.0.1", 0)) as port:
            port.settimeout(PATIENCE)
            with started(perf("--json", "--seconds=100", "--size=3000", "--urma_backend=tcp",
                              f"--connect=127.0.0.1:{port.getsockname()[1]}")) as client:
                relay.run(port.accept()[0], socket.create_connection(address_in(connect)))
                output, errors = client.communicate(timeout=PATIENCE)
        self.assertEqual(client.returncode, 0, errors)
        result = json.loads(output)

        self.assertEqual(result["messages"], len(relay.replies))
        shortest, longest = relay.replies[-1] - relay.requests[0], relay.ended - relay.began
        self.assert_between(result["seconds"], shortest, longest)
        for key, total in (("messages_per_s", len(relay.replies)), ("bytes_per_s", relay.reply_bytes)):
            with self.subTest(key):
                self.assert_between(result[key], total / longest, total / shortest)
        for key, fraction in (("rtt_p50_us", 0.5), ("rtt_p99_us", 0.99), ("rtt_p999_us", 0.999)):
            with self.subTest(key):
                self.assert_between(result[key] / 1e6, *relay.round_trip_bounds(fraction))

    def test_patterns_and_sizes(self):
        for pattern in ("echo", "stream"):
            for size, count in (("0", 0), ("1", 1), ("9K", 9216), ("1M", 1048576)):
                with self.subTest(pattern=pattern, size=size):
                    self.assertEqual(self.measure("--verify", f"--pattern={pattern}", f"--size={size}")["size"], count)

    def test_verify_finds_a_changed_bit(self):
        with listener() as (_, connect), socket.create_server(("127.0.0.1", 0)) as relay:
            relay.settimeout(PATIENCE)
            with started(perf("--verify", "--size=4K", "--urma_backend=tcp",
                              f"--connect=127.0.0.1:{relay.getsockname()[1]}")) as client:
                relay_and_spoil_replies(relay.accept()[0], socket.create_connection(address_in(connect)))
                self.assertIn("a message arrived changed", client.communicate(timeout=PATIENCE)[1])
                self.assertEqual(client.returncode, 1)

    @unittest.skipIf("undefined" in os.environ.get("CQPOLL_SANITIZE", ""), "UBSan needs descriptors of its own")
    def test_listener_outlasts_a_shortage_of_descriptors(self):
        with listener("--urma_peer_timeout_ms=60000") as (launcher, connect):
            resource.prlimit(children_of(launcher.pid)[0], resource.RLIMIT_NOFILE, (64, 64))
            with contextlib.ExitStack() as callers:
                for _ in range(64):
                    callers.enter_context(socket.create_connection(address_in(connect)))
                self.assertTrue(any("cannot accept on" in line for line in launcher.stderr))
            self.measure("--verify", connect, options=SHARED)

    @needs_namespaces
    @unittest.skipIf(os.environ.get("CQPOLL_SANITIZE"), "a sanitizer reads /proc by its own process id")
    def test_peer_in_another_pid_namespace(self):
        with listener() as (_, connect):
            client = ["unshare", "-rpf", CQPOLL, "perf", "--seconds=0.2", "--verify", "--json", "--size=1M", connect]
            result = json.loads(self.assert_succeeds(run(on_mock(*client, options=SHARED))))
        self.assertEqual((result["backend"], result["errors"]), ("verbs", 0))

    def test_many_connections_and_pollers(self):
        self.measure("--verify", "--connections=5", "--idle_connections=50", "--depth=7", "--urma_poller_num=3")

    def test_sizes_are_measured_in_turn(self):
        lines = self.assert_succeeds(run(perf("--json", "--verify", "--size=1, 4K ,1M"))).splitlines()
        self.assertEqual([json.loads(line)["size"] for line in lines], [1, 4096, 1048576])
        self.assert_fails_in_one_line(run(perf("--size=64,")), "--size")

    def test_open_loop_never_runs_ahead_of_its_schedule(self):
        for flag in MODES.values():
            for pattern in ("echo", "stream"):
                with self.subTest(flag=flag, pattern=pattern):
                    result = self.measure("--verify", "--rate=500", "--connections=2", f"--pattern={pattern}", flag,
                                          options=["--fault=delay:200us"])
                    self.assertLessEqual(result["messages"], 500 * result["seconds"] + 2)
                    # A round trip is timed from when its message was due, and the mock delays both directions.
                    # Only a message that left early can take less than the two delays.
                    self.assertGreater(result["rtt_p50_us"], 0.99 * 400)

    def test_open_loop_counts_the_wait_of_a_message_that_could_not_be_sent(self):
        # All messages are due at once but go one at a time, so the last message waits for every earlier round trip.
        result = self.measure("--rate=1e9", "--depth=1", options=["--fault=delay:1ms"])
        self.assertGreater(result["rtt_p999_us"], 0.9 * 2000 * result["messages"])

    def test_table(self):
        self.assertRegex(self.assert_succeeds(run(perf())), r"(?s)mock0.*p50 [\d.]+ us.*\d+ messages/s")

    def test_server_is_its_only_child_on_another_cpu_and_ends_with_it(self):
        with measuring() as launcher:
            [client] = children_of(launcher.pid)
            [server] = children_of(client)
            self.assertEqual(len(poller_cpus(client) | poller_cpus(server)), min(2, len(os.sched_getaffinity(0))))
            # The client gets the signal twice, as it does when its whole process group is signalled.
            os.kill(client, signal.SIGINT)
            launcher.send_signal(signal.SIGINT)
            self.assertGreater(json.loads(launcher.stdout.read())["messages"], 0)
            self.assertEqual(launcher.wait(PATIENCE), 0)
            self.assertTrue(is_gone(server))

    def test_listener_serves_clients_of_any_kind_until_signalled(self):
        with listener() as (server, connect):
            self.measure(connect, "--verify", "--size=3000", options=SHARED)
            self.measure(connect, "--verify", "--pattern=stream", options=SHARED)
            server.terminate()
            self.assertEqual(server.wait(PATIENCE), 0)
        self.assert_fails_in_one_line(run(perf(connect)), "Connection refused")

    def test_client_fails_when_the_server_is_killed_or_frozen(self):
        for ending, flags in ((signal.SIGKILL, []), (signal.SIGSTOP, ["--urma_peer_timeout_ms=1500"])):
            with self.subTest(ending), listener() as (server, connect), \
                    measuring(connect, *flags, options=SHARED) as client:
                [pid] = wait_until(lambda: children_of(server.pid))
                os.kill(pid, ending)
                self.assertEqual(client.wait(PATIENCE), 1)
                self.assertGreater(json.loads(client.stdout.read())["errors"], 0)

    def test_listener_under_load_ends_cleanly_on_sigterm_and_its_client_needs_no_timeout(self):
        for flag in MODES.values():
            with self.subTest(flag), listener(flag) as (server, connect), \
                    measuring(connect, "--urma_peer_timeout_ms=1000000", options=SHARED) as client:
                server.terminate()
                self.assertEqual(server.wait(PATIENCE), 0)
                self.assertEqual(client.wait(PATIENCE / 2), 1)

    def test_death_of_its_own_server_is_told_in_words(self):
        with started(perf("--seconds=100")) as launcher:
            [client] = wait_until(lambda: children_of(launcher.pid))
            [server] = wait_until(lambda: children_of(client))
            wait_until(lambda: poller_cpus(client))
            os.kill(server, signal.SIGKILL)
            self.assertIn(f"worker {server} was ended by signal 9 (Killed)", launcher.communicate(timeout=PATIENCE)[1])
            self.assertEqual(launcher.returncode, 1)

    def test_peers_on_different_fabrics_fall_back_or_fail_clearly(self):
        with listener() as (_, connect):
            self.assertEqual(self.measure(connect, "--urma_peer_timeout_ms=2000")["backend"], "tcp")
            required = perf(connect, "--urma_peer_timeout_ms=300", "--urma_backend=verbs")
            self.assert_fails_in_one_line(run(required), connect.split("=")[1])

    def test_wrong_flag_gets_one_line(self):
        for flag, words in (("--pattern=ping", "stream, write or read"), ("--size=-1", "--size"),
                            ("--size=1025M", "at most"),
                            ("--depth=x", "depth"), ("--seconds=0", "--seconds"), ("--seconds=nan", "--seconds"),
                            ("--connections=0", "from 1"), ("--connect=nowhere", "HOST:PORT"), ("--sise=1", "sise"),
                            ("stray", "not an option"), ("--urma_backend=ib", "auto, verbs"),
                            ("--urma_spin_us=-1", "--urma_spin_us"), ("--urma_poller_num=0", "--urma_poller_num"),
                            ("--urma_poller_cpus=1-", "CPU list"), ("--urma_poller_cpus=8000", "may use only"),
                            ("--urma_device=mlx5_9", "choose from mock0")):
            with self.subTest(flag):
                self.assert_fails_in_one_line(run(perf("--urma_backend=verbs", flag)), words)

    def test_no_device_means_tcp_or_one_line(self):
        if any(pathlib.Path("/sys/class/infiniband").glob("*")):
            self.skipTest("this machine has a device")
        plain = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
        self.assert_fails_in_one_line(run([CQPOLL, "perf", "--urma_backend=verbs"], env=plain), "cqpoll mock --")
        result = run([CQPOLL, "perf", "--seconds=0.1", "--verify", "--json"], env=plain)
        self.assertEqual(json.loads(self.assert_succeeds(result))["backend"], "tcp")
        self.assertIn("no usable RDMA device", result.stderr)
