"""Runs other people's RDMA servers and clients on the mock."""
import os
import pathlib
import re
import socket
import subprocess
import threading
import uuid

from command import BIN, PATIENCE, CommandTest, on_mock, run, started, wait_until

MOCK = BIN.parent / "lib/cqpoll/mock"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def exports(library):
    """The public symbols, with their versions."""
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return {symbol for symbol in re.findall(r"\w+@@\S+", listing) if "PRIVATE" not in symbol}


class PairTest(CommandTest):
    def run_pair(self, server, client, options=(), tcp_port=None, **more):
        """Each side is a launch of its own. Returns what the client printed."""
        options = [f"--fabric={uuid.uuid4()}", "--require-device", *options]
        with started(on_mock(*server, options=options + ["--trace"] * (tcp_port is None)),
                     **more) as serving:
            if tcp_port is None:
                self.assertTrue(any("rdma_listen" in line for line in serving.stderr), "the server never listened")
            else:
                wait_until(lambda: serving.poll() is not None or re.search(
                    rf":{tcp_port:04X} 0+:0000 0A",
                    "".join(p.read_text() for p in pathlib.Path("/proc/net").glob("tcp*"))))
            server_output = []
            reader = threading.Thread(target=lambda: server_output.append(serving.stderr.read()), daemon=True)
            reader.start()
            printed = self.assert_succeeds(run(on_mock(*client, options=options), **more))
            status = serving.wait(PATIENCE)
            reader.join()
            self.assertEqual(status, 0, server_output[0][-2000:])
            return printed

    def check_symbols(self, real, name):
        self.assertGreater(len(exports(real)), 50)
        self.assertEqual(exports(real) - exports(MOCK / f"{name}.so"), set())

    def check_pingpong(self, program, *more):
        port = free_port()
        command = [program, "-c", "-g", 1, "-p", port, *more]
        report = self.run_pair(command, [*command, "127.0.0.1"], ["--strict"], tcp_port=port)
        self.assertIn("1000 iters in", report)
        self.assertNotIn("invalid data", report)

    def check_rping(self, program, options, *more):
        command = [program, "-V", "-C", 20, "-a", "127.0.0.1", *more]
        report = self.run_pair([*command, "-s"], [*command, "-c", "-v"], options)
        self.assertEqual(report.count("ping data: rdma-ping-"), 20)

    def check_ucx(self, program, **settings):
        environment = {**os.environ, "UCX_TLS": "rc_verbs,ud_verbs", **settings}
        for test, size in [("tag_lat", 64), ("tag_bw", 1 << 20), ("ucp_put_bw", 4096), ("ucp_get", 4096)]:
            with self.subTest(test):
                port = free_port()
                command = [program, "-p", port]
                # That benchmark writes sequence numbers into a buffer that its earlier puts still use.
                options = [] if test == "ucp_put_bw" else ["--strict"]
                report = self.run_pair(command, [*command, "127.0.0.1", "-t", test, "-s", size, "-n", 200, "-w", 10],
                                       options, tcp_port=port, env=environment)
                self.assertRegex(report, r"Final: +200 ")
                self.assertNotIn("ERROR", report)

    def check_fi_pingpong(self, provider, kind, *wrapper):
        port = free_port()
        # If rxm learns of the peer's shutdown before it has polled the last message, it reposts that buffer to the
        # endpoint that it has just freed, and crashes. With a shared receive queue it reposts to that instead.
        command = [*wrapper, "env", "FI_OFI_RXM_USE_SRX=1",
                   "fi_pingpong", "-p", provider, "-e", kind, "-c", "-I", 20, "-S", 65536]
        report = self.run_pair([*command, "-B", port], [*command, "-P", port, "127.0.0.1"], tcp_port=port)
        self.assertRegex(report, r"64k +20 +=20 ")
