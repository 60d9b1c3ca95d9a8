#!/usr/bin/env python3
"""What idle connections cost on the mock: memory, descriptors, set-up time and CPU."""
import json
import re
import subprocess

BIN = "build/release/bin/"
MANY = 10_000
HARDWARE_CQE_BYTES = 64


def on_mock(*command: object, options: tuple[str, ...] = ()) -> tuple[dict[str, float], str]:
    result = subprocess.run([BIN + "cqpoll", "mock", *options, "--", *map(str, command)], check=True,
                            capture_output=True, text=True)
    return json.loads(result.stdout), result.stderr


def main() -> None:
    # Both ends are in one process, so half as many connections make as many ends.
    for count in (MANY // 8, MANY // 4, MANY // 2):
        figures, _ = on_mock(BIN + "idle_connections", count, 0.01)
        print(f"set-up of {count}: {1e6 * figures['set_up_s'] / count:.0f} us each")
    _, trace = on_mock(BIN + "cqpoll", "perf", "--json", "--seconds=0.001", "--urma_spin_us=0",
                       f"--idle_connections={MANY}", options=("--trace",))
    entries = sum(map(int, re.findall(r"ibv_create_cq .* for (\d+) entries", trace))) / (2 * MANY)
    print(f"each end: {figures['kib_per_end']} KiB of private memory (the mock's included), "
          f"{entries * HARDWARE_CQE_BYTES / 1024:.1f} KiB of CQ, {figures['descriptors_per_end']} descriptors")

    figures, _ = on_mock(BIN + "idle_connections", 100, 10)
    print(f"100 idle connections: {figures['percent_of_a_core'] / 2:.2f}% of a core for each side")


if __name__ == "__main__":
    main()
