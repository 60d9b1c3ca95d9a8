"""One short run of cqpoll or of a peer, on the same two CPUs. Each gives its figures by cqpoll perf's names."""
import contextlib
import json
import os
import pathlib
import re
import socket
import subprocess
import time
from collections.abc import Iterator

PROGRAMS = pathlib.Path("build/release/bin")
SERVER_CPU, CLIENT_CPU = (sorted(os.sched_getaffinity(0)) * 2)[:2]
SECONDS = 0.15
POLLING = "--urma_use_polling"

Figures = dict[str, float]


def output_of(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def program(name: str, *arguments: object) -> Figures:
    figures: Figures = json.loads(output_of(PROGRAMS / "cqpoll", "mock", "--", PROGRAMS / name, *arguments))
    return figures


def perf(*flags: str) -> Figures:
    return program("cqpoll", "perf", "--json", f"--seconds={SECONDS}", f"--urma_poller_cpus={CLIENT_CPU},{SERVER_CPU}",
                   *flags)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def serving(port: int, *command: object) -> Iterator[None]:
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not re.search(rf":{port:04X} 0+:0000 0A", pathlib.Path("/proc/net/tcp").read_text()):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(map(str, command))} ended before it listened")
                time.sleep(0.005)
            yield
        finally:
            server.kill()


def sockperf(*options: str) -> Figures:
    port = free_port()
    common = ["--tcp", "-i", "127.0.0.1", "-p", port, *options]
    with serving(port, "taskset", "-c", SERVER_CPU, "sockperf", "server", *common):
        report = output_of("taskset", "-c", CLIENT_CPU, "sockperf", "ping-pong", *common, "-m", 64, "-t", 1,
                           "--full-rtt")
    return {"rtt_p50_us": float(report.partition("percentile 50.000 =")[2].split()[0])}


def ucx_test(test: str, size: int, count: int, on_mock: bool) -> Figures:
    port = free_port()
    setting = (["UCX_TLS=rc_verbs,ud_verbs", PROGRAMS / "cqpoll", "mock", f"--fabric=ucx-{port}", "--"] if on_mock else
               ["UCX_TLS=posix,cma,self"])
    command = ["env", *setting, "ucx_perftest", "-p", port]
    with serving(port, *command, "-c", SERVER_CPU):
        report = output_of(*command, "-c", CLIENT_CPU, "127.0.0.1", "-t", test, "-s", size, "-n", count,
                           "-w", count // 20, "-f", "-v")
    columns = [float(column) for column in report.split()[-1].split(",")]
    return {"rtt_p50_us": 2 * columns[1], "messages_per_s": columns[-1], "bytes_per_s": columns[-1] * size}


def ucx_round_trip(on_mock: bool = False) -> Figures:
    """The better of its two message APIs, as below. It reports one way."""
    tests = (ucx_test(test, 64, 20_000 if on_mock else 150_000, on_mock) for test in ("tag_lat", "ucp_am_lat"))
    return min(tests, key=lambda run: run["rtt_p50_us"])


def ucx_stream(size: int, on_mock: bool = False) -> Figures:
    count = min(50_000 if on_mock else 1_500_000, (1 << 30) // size)
    tests = (ucx_test(test, size, count, on_mock) for test in ("tag_bw", "ucp_am_bw"))
    return max(tests, key=lambda run: run["bytes_per_s"])
