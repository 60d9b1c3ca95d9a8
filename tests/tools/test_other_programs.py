"""Debian's own RDMA programs, unchanged, on the mock."""
import subprocess

from command import on_mock, run
from program_pairs import PairTest, free_port


class OtherPrograms(PairTest):
    def perftest(self, tool, *arguments):
        port = free_port()
        command = [tool, "-F", "-n", 200, "-p", port, *arguments]
        report = self.run_pair(command, [*command, "127.0.0.1"], tcp_port=None if "-R" in arguments else port)
        self.assertRegex(report, r"#bytes +#iterations.*\n +\d+ +200 ")

    def test_every_symbol_of_the_real_libraries_is_there(self):
        for name in ("libibverbs", "librdmacm"):
            real = subprocess.check_output(["gcc", f"-print-file-name={name}.so"], text=True).strip()
            self.check_symbols(real, name)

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
                self.check_pingpong(f"ibv_{kind}_pingpong", *more)

    def test_rping(self):
        for options in ([], ["--chaos=1"], ["--copy=agent"]):
            for more in ([], ["-q"]):
                with self.subTest(options=options, more=more):
                    self.check_rping("rping", options, *more)

    def test_librdmacm_examples(self):
        for server, client, last_words in [
                (["rdma_server"], ["rdma_client", "-s", "127.0.0.1"], "rdma_client: end 0"),
                (["ucmatose", "-c", 4, "-m"], ["ucmatose", "-c", 4, "-m", "-s", "127.0.0.1"], "return status 0"),
                (["udaddy"], ["udaddy", "-s", "127.0.0.1"], "return status 0")]:
            with self.subTest(server[0]):
                self.assertIn(last_words, self.run_pair(server, client))

    def test_ucx(self):
        self.check_ucx("ucx_perftest")

    def test_libfabric(self):
        self.check_fi_pingpong("verbs;ofi_rxm", "rdm")
        self.check_fi_pingpong("verbs", "msg")

    def test_device_nodes_can_be_left_out(self):
        look = ["test", "-c", "/dev/infiniband/uverbs0"]
        self.assert_succeeds(run(on_mock(*look)))
        self.assertEqual(run(on_mock(*look, options=["--no-preload"])).returncode, run(look).returncode)
