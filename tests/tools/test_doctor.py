import json
import os
import pathlib
import tempfile

from command import CQPOLL, CommandTest, needs_namespaces, on_mock, run


class Doctor(CommandTest):
    def examine(self, machine=None, flags=(), options=(), status=0):
        with tempfile.NamedTemporaryFile("w") as file:
            print(machine, file=file, flush=True)
            options = [*options, f"--machine={file.name}"] if machine else options
            result, text = (run(on_mock(CQPOLL, "doctor", *flags, *form, options=options)) for form in (["--json"], []))
        self.assertEqual((result.returncode, text.returncode), (status, status), result.stdout + result.stderr)
        report = json.loads(result.stdout)
        for problem in report["problems"]:
            self.assertIn(f"remedy: {problem['remedy']}", text.stdout)
        return report

    def assert_finds(self, report, what, remedy):
        found = [problem for problem in report["problems"] if what in problem["what"]]
        self.assertEqual(len(found), 1, report["problems"])
        self.assertIn(remedy, found[0]["remedy"])

    def test_healthy_machine_passes_on_every_back_end(self):
        report = self.examine(options=["--strict"])
        self.assertEqual([(each["name"], each["ports"][0]["self_test"], each["ports"][0]["address_index"])
                          for each in report["devices"]], [("mock0", "passed", 1), ("mockub0", "passed", 2)])
        self.assertEqual((report["choice"]["device"], report["tcp_self_test"]), ("mock0", "passed"))
        self.assertEqual(report["shm_self_test"], "passed")
        self.assertEqual(report["host"]["cpus"], sorted(os.sched_getaffinity(0)))
        self.assertTrue(report["host"]["mock"])
        self.assertEqual([each for each in report["problems"] if "locked memory" not in each["what"]], [])

    def test_f22_poor_gids(self):
        for gid, what, remedy in [("fe80::1", "link-local", "routable IP"), ("127.0.0.1 v1", "RoCE v1", "RoCE v2"),
                                  ("192.0.2.77", "no address of this network namespace", "container")]:
            with self.subTest(gid):
                self.assert_finds(self.examine(f"[device a]\n[port 1]\ngid 3 = {gid}"), what, remedy)
        self.assert_finds(self.examine(flags=["--urma_device=mock0:1:0"]), "link-local", "--urma_gid_index")

    def test_f23_small_mtu(self):
        report = self.examine("[device a]\n[device b]\n[port 1]\nmtu = 1024")
        self.assert_finds(report, "b port 1 has an MTU of 1024", "raise the MTU")

    def test_f24_devices_that_are_of_no_use(self):
        report = self.examine("[device a]\nopenable = no\n[device b]\n[port 1]\nstate = down\n"
                              "[device c]\n[port 1]\nstate = down\nlink_layer = infiniband\n[port 2]")
        self.assertEqual([port["chosen"] for port in report["devices"][2]["ports"]], [False, True])
        self.assert_finds(report, "a cannot be examined", "/dev/infiniband")
        self.assert_finds(report, "b port 1 is not active", "interface up")
        self.assert_finds(report, "c port 1 is not active", "subnet manager")

    def test_f25_too_little_locked_memory(self):
        report = self.examine("[device a]", options=["--fault=memlock:64K"], status=1)
        self.assert_finds(report, "RDMA would not be used", "mend")
        self.assert_finds(report, "fails its self-test", "ulimit -l unlimited")
        self.examine("[device a]", options=["--fault=memlock:8M"])

    def test_port_that_carries_nothing_fails_its_self_test(self):
        report = self.examine("[device a]", ["--urma_peer_timeout_ms=1000"], ["--fault=blackhole"], status=1)
        self.assert_finds(report, "a port 1 fails its self-test", "4791")

    def test_device_that_cannot_reach_itself_is_not_blamed(self):
        report = self.examine("[device a]\napi = urma\npath = ctp")
        self.assert_finds(report, "a was not tested", "between two machines")

    def test_flag_file_of_a_service_is_read_for_our_flags_alone(self):
        with tempfile.NamedTemporaryFile("w") as file:
            print("--port=8000\n--verbose\n--urma_backend=urma", file=file, flush=True)
            self.assertEqual(self.examine(flags=[f"--flagfile={file.name}"])["choice"]["backend"], "urma")
            print("--urma_bakend=tcp", file=file, flush=True)
            self.assert_fails_in_one_line(run([CQPOLL, "doctor", f"--flagfile={file.name}"]), "line 4")

    def test_flag_file_that_the_service_would_misread(self):
        for content, words in [(b"--urma_rq_size=64\r\n--urma_device=mock0\r\n", None),
                               (b"--urma_device=mock0\n--urma_rq_size=64 \n", "rejects line 2"),
                               (b"--urma_buffer_size=4K\n", "rejects line 1"),
                               (b"\xef\xbb\xbf--urma_rq_size=64\n", "--urma_rq_size='128', not '64'"),
                               (b"--urma_device=mock0  # storage\n", "'mock0  # storage', not 'mock0'"),
                               (b'--urma_device="mock0"\n', "'\"mock0\"', not 'mock0'")]:
            with self.subTest(content), tempfile.NamedTemporaryFile() as file:
                file.write(content)
                file.flush()
                report = self.examine(flags=[f"--flagfile={file.name}"])
                self.assertEqual(report["choice"]["device"], "mock0")
                if words:
                    self.assert_finds(report, words, "no BOM")
                else:
                    self.assertNotIn("gflags", json.dumps(report))

    def test_one_report_gives_one_limit_on_locked_memory(self):
        report = self.examine(options=["--fault=memlock:64K"], status=1)
        limit = report["host"]["locked_memory_limit"]
        self.assertIn(f"limited to {limit // 1024} KiB" if limit else "does not bind", report["choice"]["reasons"][0])

    @needs_namespaces
    def test_host_without_the_usual_loopback_address(self):
        def in_namespace(set_up, *command):
            return run(["unshare", "-rn", "sh", "-c", f'{set_up} && exec "$@"', "sh", *on_mock(CQPOLL, *command)])

        other_address = "ip link set lo up && ip address flush dev lo && ip address add 10.9.8.7/32 dev lo"
        for set_up in (other_address, "true"):
            report = json.loads(self.assert_succeeds(in_namespace(set_up, "doctor", "--json")))
            self.assertEqual(report["devices"][0]["ports"][0]["self_test"], "passed")
        self.assert_succeeds(in_namespace(other_address, "perf", "--seconds=0.02"))
        self.assert_fails_in_one_line(in_namespace("true", "perf"), "ip link set lo up")

    def test_no_device_is_an_error_unless_tcp_is_asked_for(self):
        self.assert_finds(self.examine(options=["--fault=remove"], status=1), "there is no device", "ib_uverbs")
        self.examine(flags=["--urma_backend=tcp"], options=["--fault=remove"])
        report = self.examine(flags=["--urma_backend=verbs", "--urma_device=mlx5_0"], status=1)
        self.assertIn("there is no 'mlx5_0'", report["choice"]["reasons"][0])
        self.assert_fails_in_one_line(run(on_mock(CQPOLL, "doctor", "--urma_device=a:b")), "NAME[:PORT")

    def test_pollers_far_from_the_device_or_too_many(self):
        with tempfile.TemporaryDirectory() as sysfs:
            folder = pathlib.Path(sysfs, "device")
            folder.mkdir()
            (folder / "numa_node").write_text("1\n")
            (folder / "local_cpulist").write_text("8000-8003\n")
            report = self.examine(f"[device a]\nsysfs_path = {sysfs}",
                                  [f"--urma_poller_num={len(os.sched_getaffinity(0)) + 1}"])
        self.assertEqual(report["devices"][0]["numa_node"], 1)
        self.assert_finds(report, "NUMA node of a", "8000-8003")
        self.assert_finds(report, "pollers would share", "--urma_poller_num")
        report = self.examine(flags=["--urma_poller_num=2", f"--urma_poller_cpus={min(os.sched_getaffinity(0))}"])
        self.assert_finds(report, "2 pollers would share 1 CPU", "--urma_poller_cpus")

    @needs_namespaces
    def test_tight_container(self):
        script = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir cpu cpu,cpuacct &&
                    echo 50000 100000 | tee cpu.max cpu/cpu.max >cpu,cpuacct/cpu.max && ulimit -l 64 && exec "$@" """
        doctor = on_mock(CQPOLL, "doctor", "--json", "--urma_use_polling")
        report = json.loads(run(["unshare", "-rmn", "sh", "-c", script, "sh", *doctor]).stdout)
        self.assert_finds(report, "use up the CPU quota", "--urma_use_polling")
        self.assert_finds(report, "locked memory is limited to 64 KiB", "ulimit -l")
        self.assert_finds(report, "TCP fails its self-test", "loopback")
