"""The mock's /sys/class/infiniband, read in the ways that programs read it."""
import os
import pathlib
import sys
import tempfile
import unittest

from command import CQPOLL, CommandTest, on_mock, run

MACHINE = """
[device mlx5_0]
vendor = mlx5
pci_path = pci0000:3A/0000:3a:00.0/0000:3b:00.0
numa_node = 1
[port 1]
rate = 200
netdev = ens1f0
gid 0 = fe80::1 v1
gid 3 = 10.0.0.7

[device ib0]
numa_node = -1
[port 1]
link_layer = infiniband
lid = 18
"""
FUNCTION = "/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0"

C_LIBRARY = """
import ctypes as c
libc = c.CDLL(None)
libc.realpath.restype = libc.canonicalize_file_name.restype = c.c_char_p
print(libc.realpath(b"/sys/class/infiniband/mlx5_0/../..", None).decode())
print(libc.canonicalize_file_name(b"/sys/class/pci_bus/0000:3b/../../0000:3b:00.0").decode())
print(libc.scandir(b"/sys/class/infiniband", c.byref(c.c_void_p()), None, None))
found = (c.c_size_t * 16)()
libc.glob(b"/sys/class/infiniband/m*/ports/*/rate", 0, None, found)
print(c.cast(found[1], c.POINTER(c.c_char_p))[0].decode())
"""


class Sysfs(CommandTest):
    def setUp(self):
        self.scratch = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.scratch / "machine.ini").write_text(MACHINE)

    def lines_of(self, *command):
        result = run(on_mock(*command, options=[f"--machine={self.scratch}/machine.ini"]))
        return self.assert_succeeds(result).splitlines()

    def test_attributes(self):
        expected = {"mlx5_0/node_type": "1: CA",
                    "mlx5_0/node_guid": "0263:71ff:fe00:0000",
                    "mlx5_0/device/vendor": "0x15b3",
                    "mlx5_0/device/numa_node": "1",
                    "mlx5_0/device/net/ens1f0/dev_port": "0",
                    "mlx5_0/ports/1/rate": "200 Gb/sec (4X HDR)",
                    "mlx5_0/ports/1/link_layer": "Ethernet",
                    "mlx5_0/ports/1/gids/1": "0000:0000:0000:0000:0000:0000:0000:0000",
                    "mlx5_0/ports/1/gids/3": "0000:0000:0000:0000:0000:ffff:0a00:0007",
                    "mlx5_0/ports/1/gid_attrs/types/0": "IB/RoCE v1",
                    "mlx5_0/ports/1/gid_attrs/types/3": "RoCE v2",
                    "mlx5_0/ports/1/gid_attrs/ndevs/3": "ens1f0",
                    "mlx5_0/ports/1/pkeys/0": "0xffff",
                    "ib0/device/numa_node": "-1",
                    "ib0/ports/1/link_layer": "InfiniBand",
                    "ib0/ports/1/lid": "0x12",
                    "../net/ens1f0/device/infiniband/mlx5_0/fw_ver": run([CQPOLL, "--version"]).stdout.split()[-1],
                    "../infiniband_verbs/uverbs1/ibdev": "ib0"}
        values = self.lines_of("cat", *(f"/sys/class/infiniband/{name}" for name in expected))
        self.assertEqual(dict(zip(expected, values)), expected)

    def test_shell_and_its_tools(self):
        script = """set -e
            echo /sys/class/infiniband/* /dev/infiniband/*
            readlink -f /sys/class/infiniband/mlx5_0/device
            ls -lR /sys/class/infiniband/ib0/ 2>&1 >/dev/null
            find /sys/class/infiniband/ib0/ -name lid
            cd /sys//class/infiniband/ib0 && cat ports/1/state"""
        for shell in ("sh", "bash"):
            self.assertEqual(self.lines_of(shell, "-c", script), [
                "/sys/class/infiniband/ib0 /sys/class/infiniband/mlx5_0 "
                "/dev/infiniband/rdma_cm /dev/infiniband/uverbs0 /dev/infiniband/uverbs1",
                FUNCTION, "/sys/class/infiniband/ib0/ports/1/lid", "4: ACTIVE"])

    def test_calls_of_the_c_library_that_return_paths(self):
        self.assertEqual(self.lines_of(sys.executable, "-c", C_LIBRARY),
                         [FUNCTION, FUNCTION, "4", "/sys/class/infiniband/mlx5_0/ports/1/rate"])

    def test_pci_function_is_beside_the_hosts_own(self):
        self.assertEqual(self.lines_of("cat", f"{FUNCTION}/numa_node", "/sys/bus/pci/devices/0000:3b:00.0/numa_node"),
                         ["1", "1"])
        listing = ["sh", "-c", "exec 2>&1; ls /sys/bus/pci/devices/; cat /sys/bus/pci/devices/*/vendor; true"]
        if os.path.isdir("/sys/bus/pci/devices"):
            self.assertEqual(self.lines_of(*listing), run(listing).stdout.splitlines())

    def test_another_process_sees_the_traffic(self):
        count = "cat /sys/class/infiniband/mock0/ports/1/counters/port_rcv_packets"
        script = f"{count}; {CQPOLL} perf --seconds=0.05 --urma_backend=verbs >/dev/null; {count}"
        before, after = map(int, self.assert_succeeds(run(on_mock("sh", "-c", script))).split())
        self.assertEqual(before, 0)
        self.assertGreater(after, 0)

    def test_counter_never_goes_back_for_readers_that_race(self):
        count = "/sys/class/infiniband/mock0/ports/1/counters/port_xmit_data"
        reader = f"counts = [int(open('{count}').read()) for _ in range(4000)]; print(counts == sorted(counts))"
        script = f"""{CQPOLL} perf --seconds=1 --urma_backend=verbs >/dev/null &
            for each in 1 2 3; do {sys.executable} -c "{reader}" & done; wait"""
        self.assertEqual(self.assert_succeeds(run(on_mock("sh", "-c", script))).replace("\n", ""), "True" * 3)

    @unittest.skipIf(os.geteuid() != 0, "only root can change its user")
    def test_process_that_has_given_up_root_sees_the_tree(self):
        script = "import os; os.setuid(65534); print(*os.listdir('/sys/class/infiniband'))"
        self.assertEqual(self.assert_succeeds(run(on_mock(sys.executable, "-c", script))), "mock0\n")

    def test_tree_is_gone_when_the_launch_has_ended(self):
        environment = {**os.environ, "TMPDIR": str(self.scratch)}
        during = run(on_mock("sh", "-c", "ls /sys/class/infiniband $TMPDIR"), env=environment)
        self.assertRegex(self.assert_succeeds(during), r"(?s)mock0.*cqpoll-mock\.")
        self.assertEqual(os.listdir(self.scratch), ["machine.ini"])

    def test_launch_without_a_temporary_folder_runs_and_says_what_is_missing(self):
        result = run(on_mock("ibv_devinfo"), env={**os.environ, "TMPDIR": "/no/such/folder"})
        self.assertIn("mock0", self.assert_succeeds(result))
        self.assertIn("set TMPDIR", result.stderr)

    def test_bad_keys_are_refused(self):
        for lines, words in [("pci_path = ../../etc", "such as pci0000:3a/"), ("numa_node = -2", "line 2"),
                             ("[port 1]\nnetdev = ../x", "a netdev's name"), ("[port 1]\nrate = 99", "10, 25, 40")]:
            (self.scratch / "bad.ini").write_text(f"[device a]\n{lines}\n")
            self.assert_fails_in_one_line(run(on_mock("true", options=[f"--machine={self.scratch}/bad.ini"])), words)
