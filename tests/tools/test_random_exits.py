"""Whatever a program does and however it exits, it neither crashes nor hangs, and keeps its status."""
import os

from command import BIN, SOURCE, CommandTest, on_mock, run

FIRST_SEED = int(os.environ.get("CQPOLL_FIRST_SEED", "0"))
EXITS = 2000 if "CQPOLL_EXHAUSTIVE" in os.environ else 100


class RandomExits(CommandTest):
    def test_each_seed(self):
        for seed in range(FIRST_SEED, FIRST_SEED + EXITS):
            options = ["--strict", "--fault=exithook"]
            options += [f"--chaos={seed}"] * (seed % 3 == 0) + ["--fault=blackhole,nth=30"] * (seed % 5 == 0)
            options += [f"--machine={SOURCE}/tests/urma/{('rc', 'rm')[seed // 4 % 2]}.ini"] * (seed % 4 == 1)
            options += [f"--machine={SOURCE}/tests/lifetime/two_nics.ini"] * (seed % 4 == 2)
            result = run(on_mock(BIN / "random_exit", seed, options=options))
            self.assertEqual(result.returncode, seed % 100, f"seed {seed}, {options}: {result.stderr}")
            self.assertNotRegex(result.stderr, "misuse|Sanitizer|without it", f"seed {seed}, {options}")
