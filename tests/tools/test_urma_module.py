import json
import pathlib
import tempfile

from command import CQPOLL, SOURCE, CommandTest, needs_plain_build, on_mock, run

PERF = [CQPOLL, "perf", "--seconds=0.2", "--json", "--verify"]


class Urma(CommandTest):
    def test_perf_runs_in_every_waiting_mode(self):
        for mode in ("--urma_use_polling", "--urma_spin_us=0", "--urma_spin_us=100"):
            for load in (["--size=64"], ["--size=200K", "--pattern=stream"]):
                with self.subTest(mode=mode, load=load):
                    command = on_mock(*PERF, "--urma_backend=urma", mode, *load, options=["--strict"])
                    result = json.loads(self.assert_succeeds(run(command)))
                    self.assertEqual((result["backend"], result["device"], result["errors"]), ("urma", "mockub0", 0))
                    self.assertGreater(result["messages"], 0)

    def test_module_on_the_mock_is_not_found_without_the_launcher(self):
        result = run([*PERF, "--urma_backend=urma", "--urma_device=mockub0"])
        self.assert_fails_in_one_line(result, "URMA")

    def test_auto_says_why_it_skips_urma(self):
        result = run([*PERF, "--urma_device=mockub0"])
        self.assertEqual(json.loads(self.assert_succeeds(result))["backend"], "tcp")
        self.assertIn("URMA", result.stderr)

    @needs_plain_build
    def test_configuring_without_umdk_fails_and_names_the_remedy(self):
        with tempfile.TemporaryDirectory() as scratch:
            nowhere = [f"-DCMAKE_FIND_ROOT_PATH={scratch}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
            result = run(["cmake", "-GNinja", "-S", SOURCE, "-B", pathlib.Path(scratch), "-DWITH_URMA=ON", *nowhere])
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("Install UMDK 26.06 or later", " ".join(result.stderr.split()))
