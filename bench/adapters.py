"""Compares 64-byte round trips of each adapter with the plain transport, and with the same framework on TCP loopback.

Latency between two cores drifts, so each run is set against a run of the plain transport just before it.
"""
import argparse
import os
import pathlib
import statistics

from round_trip import on_mock, spread

VARIANTS = {
    "Asio, driven": ["asio_echo", "driven"],
    "Asio, driven, with a timer": ["asio_echo", "driven_with_timer"],
    "Asio, poller thread": ["asio_echo", "thread"],
    "Asio, TCP": ["asio_echo", "tcp"],
    "Asio, TCP, spinning": ["asio_echo", "tcp_spinning"],
    "protobuf": ["protobuf_echo", "verbs"],
    "protobuf, TCP, spinning": ["protobuf_echo", "tcp"],
    "gRPC, TCP": ["grpc_echo", "tcp"],
    "Thrift": ["thrift_echo", "verbs"],
    "Thrift, TCP": ["thrift_echo", "tcp"],
}
SECONDS = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="the variants with this in their names")
    parser.add_argument("--programs", type=pathlib.Path, default=pathlib.Path("build/release/bin"))
    arguments = parser.parse_args()
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2 or arguments.rounds < 1:
        raise SystemExit("this needs two CPUs and at least one round")
    for_perf = ["--json", f"--seconds={SECONDS}", "--urma_use_polling", f"--urma_poller_cpus={cpus[1]},{cpus[0]}"]

    def measure(program: str, *words: str) -> float:
        rest = for_perf if program == "cqpoll" else [str(SECONDS)]
        return on_mock(arguments.programs, arguments.programs / program, *words, *rest)

    pairs: dict[str, list[tuple[float, float]]] = {name: [] for name in VARIANTS if arguments.only in name}
    for _ in range(arguments.rounds):
        for name, results in pairs.items():
            results.append((measure("cqpoll", "perf"), measure(*VARIANTS[name])))

    print(f"{'median of rounds (range)':30}{'p50 round trip, us':32}{'plain, us':12}this / plain")
    for name, results in pairs.items():
        plain = statistics.median(plain for plain, _ in results)
        ratios = [this / plain for plain, this in results]
        print(f"{name:28}{spread([this for _, this in results]):32}{plain:8.2f}    {spread(ratios)}")


if __name__ == "__main__":
    main()
