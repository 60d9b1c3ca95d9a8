"""Debian's own RDMA programs, unchanged, on the mock."""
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
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r"\w+@@\S+", listing))


class OtherPrograms(CommandTest):
    def run_pair(self, server, client, options=(), tcp_port=None, **more):
        """Each side is a launch of its own. Returns what the client printed."""
        options = [f"--fabric={uuid.uuid4()}", *options]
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

    def perftest(self, tool, *arguments):
        port = free_port()
        command = [tool, "-F", "-n", 200, "-p", port, *arguments]
        report = self.run_pair(command, [*command, "127.0.0.1"], tcp_port=None if "-R" in arguments else port)
        self.assertRegex(report, r"#bytes +#iterations.*\n +\d+ +200 ")

    def test_every_symbol_of_the_real_libraries_is_there(self):
        for name in ("libibverbs", "librdmacm"):
            real = subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
            self.assertGreater(len(exports(real)), 50)
            for link in (f"{name}.so", f"{name}.so.1"):
                self.assertEqual(exports(real) - exports(MOCK / link), set())

    def test_perftest(self):
        for operation in ("send", "write", "read", "atomic"):
            for figure in ("lat", "bw"):
                for way in ([], ["-R"]):
                    with self.subTest(operation=operation, figure=figure, way=way):
                        self.perftest(f"ib_{operation}_{figure}", *way)

    def test_perftest_without_a_reliable_connection(self):
        for tool, kind in [("ib_send_lat", "UD"), ("ib_send_lat", "UC"), ("ib_write_bw", "UC")]:
            with self.subTest(tool=tool, kind=kind):
                self.perftest(tool, "-c", kind)

    def test_pingpongs(self):
        for kind, *more in [["rc"], ["uc"], ["ud"], ["srq"], ["rc", "-N"], ["ud", "-e"]]:
            with self.subTest(kind=kind, more=more):
                port = free_port()
                command = [f"ibv_{kind}_pingpong", "-c", "-g", 1, "-p", port, *more]
                report = self.run_pair(command, [*command, "127.0.0.1"], tcp_port=port)
                self.assertIn("1000 iters in", report)
                self.assertNotIn("invalid data", report)

    def test_rping(self):
        for options in ([], ["--chaos=1"], ["--copy=agent"]):
            for more in ([], ["-q"]):
                with self.subTest(options=options, more=more):
                    command = ["rping", "-V", "-C", 20, "-a", "127.0.0.1", *more]
                    report = self.run_pair([*command, "-s"], [*command, "-c", "-v"], options)
                    self.assertEqual(report.count("ping data: rdma-ping-"), 20)

    def test_librdmacm_examples(self):
        for server, client, last_words in [
                (["rdma_server"], ["rdma_client", "-s", "127.0.0.1"], "rdma_client: end 0"),
                (["ucmatose", "-c", 4, "-m"], ["ucmatose", "-c", 4, "-m", "-s", "127.0.0.1"], "return status 0"),
                (["udaddy"], ["udaddy", "-s", "127.0.0.1"], "return status 0")]:
            with self.subTest(server[0]):
                self.assertIn(last_words, self.run_pair(server, client))

    def test_ucx(self):
        environment = {**os.environ, "UCX_TLS": "rc_verbs,ud_verbs"}
        for test, size in [("tag_lat", 64), ("tag_bw", 1 << 20), ("ucp_put_bw", 4096), ("ucp_get", 4096)]:
            with self.subTest(test):
                port = free_port()
                command = ["ucx_perftest", "-p", port]
                report = self.run_pair(command, [*command, "127.0.0.1", "-t", test, "-s", size, "-n", 200, "-w", 10],
                                       tcp_port=port, env=environment)
                self.assertRegex(report, r"Final: +200 ")

    def test_device_nodes_can_be_left_out(self):
        look = ["test", "-c", "/dev/infiniband/uverbs0"]
        self.assert_succeeds(run(on_mock(*look)))
        self.assertEqual(run(on_mock(*look, options=["--no-preload"])).returncode, run(look).returncode)
