#!/usr/bin/env python3
"""Compares 64-byte polling round trips: cqpoll on verbs and URMA, raw verbs (all on the mock), and TCP loopback.

Latency between two cores drifts, so they take turns on the same cores, and ratios are taken within each round.
"""
import argparse
import json
import os
import pathlib
import re
import socket
import statistics
import subprocess
import time


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout


def on_mock(programs: pathlib.Path, *command: object) -> float:
    return float(json.loads(output_of(programs / "cqpoll", "mock", "--", *command))["rtt_p50_us"])


def tcp_loopback(server_cpu: int, client_cpu: int, *options: str) -> float:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        common = ["--tcp", "-i", "127.0.0.1", "-p", str(probe.getsockname()[1]), *options]
    with subprocess.Popen(["taskset", "-c", str(server_cpu), "sockperf", "server", *common],
                          stdout=subprocess.DEVNULL) as server:
        try:
            time.sleep(0.3)
            report = output_of("taskset", "-c", client_cpu, "sockperf", "ping-pong", *common, "-m", 64, "-t", 1,
                               "--full-rtt")
        finally:
            server.terminate()
    median = re.search(r"percentile 50.000 =\s*([\d.]+)", report)
    if median is None:
        raise SystemExit("sockperf gave no median:\n" + report)
    return float(median[1])


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):8.2f}  ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--programs", type=pathlib.Path, default=pathlib.Path("build/release/bin"))
    arguments = parser.parse_args()
    programs = arguments.programs
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2 or arguments.rounds < 1:
        raise SystemExit("this needs two CPUs and at least one round")
    server, client = cpus[:2]

    perf = [programs / "cqpoll", "perf", "--json", "--seconds=0.5", "--urma_use_polling",
            f"--urma_poller_cpus={client},{server}"]
    rounds = [{
        "cqpoll on URMA, mockub0": on_mock(programs, *perf, "--urma_backend=urma"),
        "cqpoll, mock0": on_mock(programs, *perf),
        "raw verbs, mock0": on_mock(programs, programs / "raw_verbs_echo", 0.5),
        "TCP loopback, blocking": tcp_loopback(server, client),
        "TCP loopback, spinning": tcp_loopback(server, client, "--nonblocked"),
    } for _ in range(arguments.rounds)]

    print(f"{'median of rounds (range)':26}{'p50 round trip, us':30}cqpoll on mock0 / this")
    for name in rounds[0]:
        ratios = [each["cqpoll, mock0"] / each[name] for each in rounds]
        print(f"{name:24}{spread([each[name] for each in rounds]):30}{spread(ratios)}")


if __name__ == "__main__":
    main()
