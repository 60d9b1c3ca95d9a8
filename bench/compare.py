"""Measures cqpoll beside its peers. Each pair runs back to back on the same cores, and only ratios count."""
import argparse
import dataclasses
import functools
import json
import pathlib
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any

import charts
import runs
from costs import costs
from runs import POLLING, SECONDS, Figures

Run = Callable[[], Figures]
RTT, RATE, BYTES = "rtt_p50_us", "messages_per_s", "bytes_per_s"
UNITS = {RTT: ("µs", 1.0), RATE: ("million/s", 1e6), BYTES: ("GB/s", 1e9)}
LARGE_BUFFERS = "--urma_buffer_size=65536", "--urma_rq_size=32"


@dataclasses.dataclass
class Pair:
    work: str
    peer: str
    ours: Run
    theirs: Run
    figure: str = RTT
    target: float | None = None  # for ours / theirs: at most for a time, and at least for a rate
    is_headline: bool = False


def perf(*flags: str) -> Run:
    return functools.partial(runs.perf, POLLING, *flags)


def stream(size: int, *flags: str) -> Run:
    """Longer, as it has no warm-up, and first touches megabytes."""
    return perf("--pattern=stream", "--seconds=1", f"--size={size}", *flags)


def program(name: str, *variant: str) -> Run:
    return functools.partial(runs.program, name, *variant, SECONDS)


def ucx_stream(size: int, on_mock: bool = False) -> Run:
    return functools.partial(runs.ucx_stream, size, on_mock)


PLAIN = perf()
TUNED_STREAM = stream(1 << 20, *LARGE_BUFFERS)
FLOORS = functools.partial(runs.program, "floors")
ASIO = program("asio_echo", "driven")
PROTOBUF = program("protobuf_echo", "verbs")
PAIRS = {
    "Transport": [
        Pair("64 B round trip", "raw verbs", PLAIN, program("raw_verbs_echo"), RTT, 1.15, True),
        Pair("64 B round trip", "UCX", PLAIN, runs.ucx_round_trip, RTT, 1.0, True),
        Pair("64 B round trip", "TCP, blocking", PLAIN, runs.sockperf, is_headline=True),
        Pair("64 B round trip", "one cache line", PLAIN, FLOORS),
        Pair("64 B stream", "UCX", stream(64), ucx_stream(64), RATE, 2.0, True),
        Pair("1 MiB stream", "UCX", stream(1 << 20), ucx_stream(1 << 20), BYTES, 1.5, True),
        Pair("1 MiB stream, 64 KiB buffers", "UCX", TUNED_STREAM, ucx_stream(1 << 20), BYTES, 1.5, True),
        Pair("1 MiB stream, 64 KiB buffers", "memcpy", TUNED_STREAM, FLOORS, BYTES),
        Pair("64 B round trip", "UCX on the mock", PLAIN, functools.partial(runs.ucx_round_trip, True), RTT, 1.0),
        Pair("64 B stream", "UCX on the mock", stream(64), ucx_stream(64, True), RATE, 1.0),
        Pair("1 MiB stream", "UCX on the mock", stream(1 << 20), ucx_stream(1 << 20, True), BYTES, 1.0),
        Pair("1 MiB stream, 64 KiB buffers", "UCX on the mock", TUNED_STREAM, ucx_stream(1 << 20, True), BYTES, 1.0),
        Pair("Round trip in the default mode", "polling", runs.perf, PLAIN, RTT, 1.1),
        Pair("Round trip with 10,000 idle", "none idle", perf("--idle_connections=10000"), PLAIN, RTT, 1.1),
        Pair("Round trip on URMA", "verbs", perf("--urma_backend=urma"), PLAIN, RTT, 1.2),
        Pair("Round trip on our TCP", "TCP, spinning", perf("--urma_backend=tcp"),
             functools.partial(runs.sockperf, "--nonblocked"), RTT, 1.0),
    ],
    "Adapters": [
        Pair("Asio, driven", "plain transport", ASIO, PLAIN, RTT, 1.5),
        Pair("Asio, driven, with a timer", "plain transport", program("asio_echo", "driven_with_timer"), PLAIN),
        Pair("Asio, driven", "Asio on TCP, spinning", ASIO, program("asio_echo", "tcp_spinning"), is_headline=True),
        Pair("Asio, poller thread", "Asio on TCP", program("asio_echo", "thread"), program("asio_echo", "tcp")),
        Pair("Protobuf call", "plain transport", PROTOBUF, PLAIN, RTT, 2.0),
        Pair("Protobuf call", "the same on our TCP", PROTOBUF, program("protobuf_echo", "tcp")),
        Pair("Protobuf call", "gRPC", PROTOBUF, program("grpc_echo", "tcp"), is_headline=True),
        Pair("Thrift call", "Thrift on TCP", program("thrift_echo", "verbs"), program("thrift_echo", "tcp")),
    ],
}
SWEEP: dict[str, Callable[[int], Run]] = {
    "cqpoll, 64 KiB buffers": lambda size: stream(size, *LARGE_BUFFERS), "cqpoll": stream, "UCX": ucx_stream}


def summary(values: list[float]) -> Figures:
    ordered = sorted(values)
    return {"median": statistics.median(values), "lower_quartile": ordered[len(values) // 4],
            "upper_quartile": ordered[-1 - len(values) // 4], "least": ordered[0], "most": ordered[-1]}


def compare(pair: Pair, rounds: int) -> dict[str, Any]:
    print(f"{pair.work} beside {pair.peer}", file=sys.stderr)
    ours: list[float] = []
    theirs: list[float] = []
    for number in range(rounds):
        for results, run in [(ours, pair.ours), (theirs, pair.theirs)][::-1 if number % 2 else 1]:
            results.append(run()[pair.figure])
    return {"work": pair.work, "peer": pair.peer, "figure": pair.figure, "target": pair.target,
            "is_headline": pair.is_headline, "ours": summary(ours), "theirs": summary(theirs),
            "ratio": summary([a / b for a, b in zip(ours, theirs)]),
            "difference": summary([a - b for a, b in zip(ours, theirs)])}


def sweep(rounds: int) -> dict[str, dict[int, float]]:
    rates: dict[str, dict[int, list[float]]] = {name: {} for name in SWEEP}
    for size in [64, 1 << 10, 1 << 13, 1 << 16, 1 << 20] * rounds:
        for name, run_of in SWEEP.items():
            rates[name].setdefault(size, []).append(run_of(size)()[BYTES] / 1e9)
    return {name: {size: statistics.median(each) for size, each in by_size.items()} for name, by_size in rates.items()}


def parts() -> Figures:
    report = runs.output_of(runs.PROGRAMS / "parts", "--benchmark_format=json", "--benchmark_min_time=0.1")
    return {each["name"]: each["cpu_time"] for each in json.loads(report)["benchmarks"]}


def table(heads: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *rows])


def row_of(result: dict[str, Any]) -> list[str]:
    unit, scale = UNITS[result["figure"]]
    ratio, target, is_time = result["ratio"], result["target"], result["figure"] == RTT
    is_met = target is not None and (ratio["median"] <= target if is_time else ratio["median"] >= target)
    return [result["work"], result["peer"], f"{result['ours']['median'] / scale:.3g} {unit}",
            f"{result['theirs']['median'] / scale:.3g} {unit}",
            f"{ratio['median']:.3g} ({ratio['lower_quartile']:.3g} to {ratio['upper_quartile']:.3g})",
            "" if target is None else f"{'≤' if is_time else '≥'} {target}: {'met' if is_met else 'missed'}"]


def tables(results: dict[str, Any]) -> dict[str, str]:
    heads = ["Work", "Peer", "cqpoll", "Peer's", "cqpoll / peer", "Target"]
    made = {name: table(heads, list(map(row_of, results[name]))) for name in PAIRS if results[name]}
    if "Costs" in results:
        lone, packed = results["Costs"].values()
        made["Costs"] = table(["For each message", *results["Costs"]],
                              [[name, f"{lone[name]:.4g}", f"{packed[name]:.4g}"] for name in lone])
        made["Parts"] = table(["Benchmark", "ns"], [[name, f"{time:.1f}"] for name, time in results["Parts"].items()])
    return made


def update_docs(results: dict[str, Any]) -> None:
    page = pathlib.Path("docs/performance.md")
    for name, made in tables(results).items():
        page.write_text(re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", lambda found: found[1] + made, page.read_text()))
    speed_ups = {f"{each['work']}, beside {each['peer']}":
                 each["ratio"]["median"] ** (-1 if each["figure"] == RTT else 1)
                 for name in PAIRS for each in results[name] if each["is_headline"]}
    pathlib.Path("docs/speed.svg").write_text(charts.speed_ups(
        speed_ups, "Speed of cqpoll on the mock, in times the peer's (UCX on shared memory, TCP on loopback)"))
    pathlib.Path("docs/sizes.svg").write_text(charts.rates_by_size(
        results["Sizes"], "GB/s one way, by message size: cqpoll on the mock device, UCX on shared memory"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("build/compare.json"), help="where all goes")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", metavar="WORDS", help="the pairs with these in 'WORK beside PEER'")
    choice.add_argument("--update-docs", action="store_true", help="rewrite the manual's tables and charts")
    arguments = parser.parse_args()
    if runs.SERVER_CPU == runs.CLIENT_CPU or arguments.rounds < 1:
        parser.error("this needs two CPUs and at least one round")

    results: dict[str, Any] = {
        name: [compare(pair, arguments.rounds) for pair in pairs if arguments.only in f"{pair.work} beside {pair.peer}"]
        for name, pairs in PAIRS.items()}
    if not any(results.values()):
        parser.error(f"no pair has {arguments.only!r} in its name")
    if not arguments.only:
        results |= {"Costs": {"Alone": costs(1), "100 in flight": costs(100)}, "Parts": parts(),
                    "Sizes": sweep(min(arguments.rounds, 3))}
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(*tables(results).values(), f"JSON: {arguments.json}", sep="\n")
    if arguments.update_docs:
        update_docs(results)


if __name__ == "__main__":
    main()
