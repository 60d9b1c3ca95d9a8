"""gRPC on cqpoll beside gRPC alone: bench/grpc [--update-docs]. docs/performance.md has the method."""
import functools
import json
import pathlib
import statistics
import sys

from compare import replace_tables, table
from runs import Figures, output_of

ROUNDS = 11
SECONDS = 0.5
PATHS = {
    "TCP": ["--path=tcp"],
    "Unix socket": ["--path=unix"],
    "shm": ["--urma_backend=shm"],
    "shm, no spinning": ["--urma_backend=shm", "--urma_spin_us=0"],
    "Our TCP": ["--urma_backend=tcp"],
    "Plain, on our port": ["--urma_backend=shm", "--path=shared_port"],
}
# For each figure: its unit, what to divide it by, and whether more is better.
UNITS = {"rtt_p50_us": ("µs", 1, False), "rtt_p99_us": ("µs", 1, False), "cpu_us_per_call": ("µs", 1, False),
         "calls_per_s": ("thousand/s", 1e3, True), "bytes_per_s": ("GB/s", 1e9, True)}
ROWS = [
    ("64 B call, sync, p50", "sync", "rtt_p50_us"),
    ("64 B call, sync, p99", "sync", "rtt_p99_us"),
    ("64 B call, sync, CPU", "sync", "cpu_us_per_call"),
    ("64 B call, sync, p50, unpinned", "--nopin_sides sync", "rtt_p50_us"),
    ("64 B call, callbacks, p50", "callback", "rtt_p50_us"),
    ("64 B call, callbacks, p99", "callback", "rtt_p99_us"),
    ("64 B call, callbacks, CPU", "callback", "cpu_us_per_call"),
    ("Many calls", "many", "calls_per_s"),
    ("Many calls, CPU for each", "many", "cpu_us_per_call"),
    ("Many calls, unpinned", "--nopin_sides many", "calls_per_s"),
    ("1 MiB stream", "stream", "bytes_per_s"),
    ("1 MiB stream, CPU for each message", "stream", "cpu_us_per_call"),
    ("1 MiB stream, unpinned", "--nopin_sides stream", "bytes_per_s"),
]


@functools.cache
def rounds_of(work: str) -> list[dict[str, Figures]]:
    return [{path: json.loads(output_of("build/conda/bin/grpc_calls", *flags, *work.split(), SECONDS))
             for path, flags in PATHS.items()} for _ in range(ROUNDS)]


def cell(work: str, figure: str, path: str) -> str:
    unit, divisor, is_more_better = UNITS[figure]
    value = statistics.median(each[path][figure] for each in rounds_of(work)) / divisor
    ratios = [each[path][figure] / each["TCP"][figure] for each in rounds_of(work)]
    low, middle, high = statistics.quantiles(ratio if is_more_better else 1 / ratio for ratio in ratios)
    text = f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
    return text if path == "TCP" else f"{text}, **{middle:.2f}** ({low:.2f} to {high:.2f})"


def main() -> None:
    if sys.argv[1:] not in ([], ["--update-docs"]):
        raise SystemExit(__doc__)
    rows = [[name, *(cell(work, figure, path) for path in PATHS)] for name, work, figure in ROWS]
    made = table(["Work", *PATHS], rows)
    print(made)
    if sys.argv[1:]:
        replace_tables(pathlib.Path("docs/performance.md"), {"gRPC": made})


if __name__ == "__main__":
    main()
