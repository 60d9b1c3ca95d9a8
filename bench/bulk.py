"""Batches, rails and streams on the mock: bench/bulk [--update-docs]. docs/performance.md has the method."""
import json
import pathlib
import statistics
import sys
import tempfile

from compare import replace_tables, table
from costs import instructions_and_allocations, trace_of
from runs import PROGRAMS, Figures, output_of, program

PIECES = 20_000
ROUNDS = 7
RAILS = "--machine=examples/rails.ini"


def costs_of_a_piece(direction: str, devices: str, machine: str) -> Figures:
    """Set-up drops out of the difference between a trace of two batches and one of none."""
    def counts(batches: int) -> tuple[int, int]:
        trace = trace_of([machine], "batch_one_thread", direction, PIECES, batches, devices)
        return sum(trace.count(f": ibv_post_{queue} ") for queue in ("send", "srq_recv")), trace.count(", SUCCESS")

    allocations = int(output_of(PROGRAMS / "cqpoll", "mock", machine, "--", PROGRAMS / "batch_one_thread", direction,
                                PIECES, 10, devices))
    instructions, _, _ = instructions_and_allocations(
        [machine], "measured_batches", "batch_one_thread", direction, PIECES, 2, devices)
    doorbells, cqes = ((long - short) / (2 * PIECES) for long, short in zip(counts(2), counts(0)))
    return {"instructions for each piece": instructions / (2 * PIECES), "doorbells for each piece": doorbells,
            "CQEs for each piece": cqes, "allocations for each batch": allocations / 10}


def costs_table() -> str:
    with tempfile.NamedTemporaryFile("w") as machine:
        print("[device a]", "[device b]", sep="\n", file=machine, flush=True)
        columns = {f"{direction.title()}, {rails}": costs_of_a_piece(direction, devices, f"--machine={machine.name}")
                   for rails, devices in (("one rail", "a"), ("two rails", "a,b")) for direction in ("write", "read")}
    rows = [[name, *(f"{column[name]:.3g}" for column in columns.values())] for name in columns["Read, one rail"]]
    return table([f"{PIECES:,} pieces of 4 KiB", *columns], rows)


def perf_on_rails(direction: str, rails: int, *options: str, flags: tuple[str, ...] = ()) -> Figures:
    devices = ",".join(f"rail{number}" for number in range(rails))
    figures: Figures = json.loads(output_of(
        PROGRAMS / "cqpoll", "mock", RAILS, *options, "--", PROGRAMS / "cqpoll", "perf", "--json", "--seconds=1",
        f"--pattern={direction}", "--pieces=2000", "--size=32K", f"--urma_device={devices}", *flags))
    return figures


def rails_table() -> str:
    """`perf` fails unless every byte is right and each notice has come once."""
    rows = []
    for direction in ("write", "read"):
        one, two, four = (perf_on_rails(direction, rails)["bytes_per_s"] for rails in (1, 2, 4))
        cut = perf_on_rails(direction, 2, "--fault=blackhole:rail0,nth=1000", flags=("--verify",))
        if cut["rail_failures"] == 0:
            raise SystemExit("the rail that was cut off did not fail")
        rows.append([direction.title(), f"{one / 2**20:.0f} MiB/s", f"{two / one:.2f}", f"{four / one:.2f}",
                     f"{cut['errors']} errors; that batch took {cut['rtt_p99_us'] / 1e6:.1f} s"])
    return table(["2,000 pieces of 32 KiB", "One rail", "Two, against one", "Four, against one",
                  "One of two black-holed in mid-batch"], rows)


def streams_row(backend: str) -> list[str]:
    """The three variants alternate, and the worst round counts beside the median."""
    rounds = [[program("small_beside_large", f"--urma_backend={backend}", variant, 0.5)
               for variant in ("alone", "beside", "behind")] for _ in range(ROUNDS)]
    p99s = [[each["rtt_p99_us"] for each in variants] for variants in rounds]
    ratios = [beside / alone for alone, beside, _ in p99s]
    rate = statistics.median(beside["bytes_per_s"] / behind["bytes_per_s"] for _, beside, behind in rounds)
    return [backend, *(f"{statistics.median(column):,.1f} µs" for column in zip(*p99s)),
            f"**{statistics.median(ratios):.1f}** (at worst {max(ratios):.1f})", f"{rate:.2f}"]


def main() -> None:
    if sys.argv[1:] not in ([], ["--update-docs"]):
        raise SystemExit(__doc__)
    tables = {"Pieces": costs_table(), "Rails": rails_table(), "Streams": table(
        ["p99 of 64 B", "Alone", "Beside 64 MiB messages", "Behind them", "Beside, against alone",
         "The large messages' rate, beside against behind"], list(map(streams_row, ("verbs", "shm", "tcp"))))}
    print(*tables.values(), sep="\n")
    if sys.argv[1:]:
        replace_tables(pathlib.Path("docs/performance.md"), tables)


if __name__ == "__main__":
    main()
