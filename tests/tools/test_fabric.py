"""The command on each vendor's profile, the fabric's settings, and `doctor --peer`."""
import contextlib
import json
import os
import re
import tempfile

from command import CQPOLL, CommandTest, needs_namespaces, on_mock, run, started

DEVICES = {"mlx5": "mlx5_0", "bnxt_re": "bnxt_re0", "irdma": "irdma0", "hns": "hns_0", "erdma": "erdma_0",
           "udma": "udma2"}
PERF = (CQPOLL, "perf", "--verify", "--json", "--seconds=0.02")


@contextlib.contextmanager
def machine_of(text):
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        yield [f"--machine={file.name}", f"--fabric=test-{os.getpid()}"]


@contextlib.contextmanager
def listening(options, *flags):
    with started(on_mock(CQPOLL, "perf", "--listen=127.0.0.1:0", *flags, options=options)) as server:
        yield next(filter(None, (re.search(r"listening on (\S+)", line) for line in server.stderr)))[1]


class Vendors(CommandTest):
    def test_perf_passes_at_every_size_with_rdma_required(self):
        for vendor, device in DEVICES.items():
            with self.subTest(vendor):
                command = on_mock(*PERF, "--urma_backend=verbs,urma", "--size=16,64,100,4K,64K,1M",
                                  options=["--strict", f"--vendor={vendor}"])
                reports = [json.loads(line) for line in self.assert_succeeds(run(command)).splitlines()]
                self.assertEqual([(each["device"], each["errors"]) for each in reports], [(device, 0)] * 6)
                self.assertTrue(all(each["messages"] for each in reports))

    def test_doctor_passes(self):
        for vendor in DEVICES:
            with self.subTest(vendor):
                self.assert_succeeds(run(on_mock(CQPOLL, "doctor", options=["--strict", f"--vendor={vendor}"])))

    def test_unknown_vendor_is_refused_with_the_known_ones(self):
        self.assert_fails_in_one_line(run(on_mock("true", options=["--vendor=intel"])), "choose from mlx5, bnxt_re")


class Settings(CommandTest):
    def trace_of(self, *flags, options=()):
        result = run(on_mock(*PERF[:-1], "--seconds=0.001", *flags, options=["--trace", *options]))
        self.assertEqual(result.returncode, 0, result.stderr[-2000:])
        return result.stderr

    def values_of(self, name, trace):
        return re.findall(rf" {name}=(\w+)", trace)

    def test_both_queue_pairs_get_them(self):
        with machine_of("[device a]\n[port 1]\npkey 3 = 0x8002") as machine:
            trace = self.trace_of("--urma_traffic_class=106", "--urma_service_level=3", "--urma_pkey=0x8002",
                                  "--urma_mtu=1024", "--urma_ack_timeout_us=70000", "--nourma_relaxed_ordering",
                                  options=machine)
        for name, value in [("traffic_class", 106), ("service_level", 3), ("pkey_index", 3), ("path_mtu", 1024),
                            ("timeout", 14)]:
            self.assertEqual(self.values_of(name, trace), [str(value)] * 2, name)
        self.assertNotIn("relaxed_ordering", trace)

    def test_defaults_follow_the_peer_timeout_and_spread_the_interrupts(self):
        trace = self.trace_of("--urma_poller_num=3", "--connections=3", options=["--vendor=mlx5"])
        self.assertEqual(set(self.values_of("timeout", trace)), {"18"})
        self.assertIn("relaxed_ordering", trace)
        client = re.search(r"mock\[(\d+)\]: ibv_create_qp", trace)[1]
        self.assertEqual(len(set(re.findall(rf"mock\[{client}\]: ibv_create_cq.* comp_vector=(\d+)", trace))), 3)
        self.assertEqual(set(self.values_of("timeout", self.trace_of("--urma_peer_timeout_ms=60000"))), {"20"})
        on_urma = self.trace_of("--urma_backend=urma", "--urma_peer_timeout_ms=60000", "--urma_jetty_mode=rm")
        self.assertEqual((set(self.values_of("err_timeout", on_urma)), set(self.values_of("mode", on_urma))),
                         ({"23"}, {"RM"}))

    def test_bad_values_are_refused_with_what_is_allowed(self):
        for flag, words in [("traffic_class=256", "0 to 255"), ("service_level=16", "0 to 15"), ("mtu=1500", "1024"),
                            ("pkey=0x8000", "0x0001 to 0xffff"), ("ack_timeout_us=-1", "from 8"),
                            ("path=utp", "auto, rtp or ctp"), ("jetty_mode=um", "auto, rc or rm"),
                            ("priority=16", "0 to 15"), ("backend=verbs,", "commas"), ("backend=tcp,auto", "auto")]:
            with self.subTest(flag):
                self.assert_fails_in_one_line(run([CQPOLL, "perf", f"--urma_{flag}"]), words)

    def test_doctor_shows_them(self):
        doctor = (CQPOLL, "doctor", "--urma_traffic_class=106", "--urma_mtu=1024")
        self.assertIn("106 (DSCP 26)", self.assert_succeeds(run(on_mock(*doctor))))
        self.assertEqual(json.loads(self.assert_succeeds(run(on_mock(*doctor, "--json"))))["fabric"],
                         {"traffic_class": 106, "service_level": None, "pkey": None, "mtu": 1024,
                          "ack_timeout_us": 1073742, "relaxed_ordering": True})


class Paths(CommandTest):
    def test_name_that_matches_nothing_is_a_warning_and_fails_the_doctor(self):
        flag = "--urma_device=mock0,mockub0,mokc1"
        perf = run(on_mock(*PERF, flag))
        self.assertEqual((perf.returncode, set(re.findall(r"no RDMA device '(\w+)'", perf.stderr))), (0, {"mokc1"}))
        doctor = run(on_mock(CQPOLL, "doctor", flag))
        self.assertEqual(doctor.returncode, 1)
        self.assertIn("error: --urma_device names 'mokc1'", doctor.stdout)

    def test_perf_reports_a_partial_fallback(self):
        with machine_of("[device a]") as machine:
            options = [*machine, "--fault=fail:create_qp,nth=3"]
            report = json.loads(self.assert_succeeds(run(on_mock(*PERF, "--connections=3", options=options))))
            text = self.assert_succeeds(run(on_mock(*PERF, "--nojson", "--connections=3", options=options)))
        self.assertEqual((report["backend"], report["fallbacks"]), ("verbs,tcp", 1))
        self.assertIn("1 of 3 connection(s) fell back to TCP: a: ibv_create_qp failed", text)

    @needs_namespaces
    def test_server_goes_by_the_real_prefix_and_then_by_the_route(self):
        # The client is on no subnet of the server's, or on one that a guess of /24 would not single out.
        addresses = {"s1": "10.0.0.1/30", "s2": "10.0.0.5/30", "s3": "10.9.0.1/16"}
        set_up = ["ip link set lo up", *(f"ip address add {each} dev lo" for each in addresses.values()),
                  "ip route add 10.0.1.0/24 dev lo src 10.9.0.1"]
        for client, expected in [("10.0.0.6", "s2"), ("10.0.0.2", "s1"), ("10.9.200.7", "s3"), ("10.0.1.9", "s3")]:
            text = "".join(f"[device {name}]\n[port 1]\ngid 0 = {address.split('/')[0]}\n"
                           for name, address in {**addresses, "c": client}.items())
            script = f"""{" && ".join(set_up)} || exit
                         "$1" perf --listen=127.0.0.1:7000 &
                         until ss -Htln | grep -q :7000; do sleep 0.01; done
                         "$1" perf --connect=127.0.0.1:7000 --urma_device=c --seconds=0.01 --v=1 2>&1; kill $!"""
            with self.subTest(client), machine_of(text) as machine:
                command = ["unshare", "-rn", *on_mock("sh", "-c", script, "sh", CQPOLL, options=machine)]
                self.assertIn(f"to '{expected}:1:0'", run(command).stdout)


class Peer(CommandTest):
    MACHINE = """[device c1]\n[port 1]\ngid 0 = 10.0.1.1\nnetwork = 1
                 [device c2]\n[port 1]\ngid 0 = 10.0.2.1\nnetwork = 2\nswitch_mtu = 1024
                 [device c3]\n[port 1]\nlink_layer = infiniband
                 [device s1]\n[port 1]\ngid 0 = 10.0.1.2\nnetwork = 1
                 [device s2]\n[port 1]\ngid 0 = 10.0.2.2\nnetwork = 2"""

    def doctor(self, machine, address, *flags):
        return run(on_mock(CQPOLL, "doctor", f"--peer={address}", "--urma_peer_timeout_ms=1000", *flags,
                           options=machine))

    def test_every_pair_is_tried_with_a_small_and_a_large_packet(self):
        with machine_of(self.MACHINE) as machine, listening(machine, "--urma_device=s1,s2") as address:
            result = self.doctor(machine, address, "--json", "--urma_device=c1,c2,c3")
            mended = self.doctor(machine, address, "--urma_device=c2", "--urma_mtu=1024")
        report = json.loads(result.stdout)
        rows = [(each["from"][:2], (each["to"] or "")[1:3], each["small"][:6], (each["large"] or "")[:6])
                for each in report["peer"]["paths"]]
        self.assertEqual(rows, [("c1", "s1", "passed", "passed"), ("c1", "s2", "failed", ""),
                                ("c2", "s1", "failed", ""), ("c2", "s2", "passed", "failed"), ("c3", "", "failed", "")])
        of_paths = [(each["severity"], "--urma_mtu" in each["remedy"])
                    for each in report["problems"] if each["what"].startswith("the path")]
        self.assertEqual((result.returncode, of_paths), (1, [("warning", False), ("warning", False), ("error", True)]))
        self.assertRegex(self.assert_succeeds(mended),
                         r"c2:1:0 .*10\.0\.2\.1.* 's2:1:0' .*10\.0\.2\.2.* ok +ok +\d+ us")

    def test_no_listener_and_a_bad_address(self):
        with machine_of("[device a]") as machine:
            result = self.doctor(machine, "127.0.0.1:1")
            self.assertEqual(result.returncode, 1)
            self.assertIn("is a listener running there?", result.stdout)
            self.assert_fails_in_one_line(self.doctor(machine, "127.0.0.1"), "HOST:PORT")
