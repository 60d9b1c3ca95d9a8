"""One short run of cqpoll or of a peer, on the same two CPUs. Each gives its figures by cqpoll perf's names."""
import contextlib
import functools
import json
import os
import pathlib
import re
import socket
import subprocess
import time
from collections.abc import Callable, Iterator

PROGRAMS = pathlib.Path("build/release/bin")
NEWEST_UCX = pathlib.Path("build/environments/ucx/bin")
SERVER_CPU, CLIENT_CPU = (sorted(os.sched_getaffinity(0)) * 2)[:2]
SECONDS = 0.1

Figures = dict[str, float]
Run = Callable[[], Figures]


def output_of(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def program(name: str, *arguments: object) -> Figures:
    """Under the mock, which only the verbs and URMA back ends use. Of several results, the last counts."""
    report = output_of(PROGRAMS / "cqpoll", "mock", "--", PROGRAMS / name, *arguments)
    figures: Figures = json.loads(report.splitlines()[-1])
    return figures


def floor_us() -> float:
    return float(json.loads(output_of(PROGRAMS / "floors"))["rtt_p50_us"])


def perf(backend: str, *flags: str, size: int = 64, seconds: float = SECONDS, warms_up: bool = True) -> Figures:
    """A first measurement of the same size is the warm-up, in which the pool gets its pages."""
    return program("cqpoll", "perf", "--json", f"--urma_backend={backend}", "--urma_use_polling",
                   f"--seconds={seconds}", f"--size={size},{size}" if warms_up else f"--size={size}",
                   f"--urma_poller_cpus={CLIENT_CPU},{SERVER_CPU}", *flags)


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


def spinning_sockperf() -> Figures:
    port = free_port()
    common = ["--tcp", "-i", "127.0.0.1", "-p", port, "--nonblocked"]
    with serving(port, "taskset", "-c", SERVER_CPU, "sockperf", "server", *common):
        report = output_of("taskset", "-c", CLIENT_CPU, "sockperf", "ping-pong", *common, "-m", 64, "-t", 1,
                           "--full-rtt")
    return {"rtt_p50_us": float(report.partition("percentile 50.000 =")[2].split()[0])}


@functools.cache
def ucx_releases() -> dict[str, pathlib.Path]:
    """The folders of Debian's UCX and of conda-forge's, by version."""
    folders = [folder for folder in (pathlib.Path("/usr/bin"), NEWEST_UCX) if (folder / "ucx_perftest").exists()]
    return {re.findall(r"\d+\.\d+", output_of(folder / "ucx_info", "-v"))[0]: folder for folder in folders}


def ucx_test(folder: pathlib.Path, settings: str, options: str, size: int, count: int) -> Figures:
    """UCX reports a one-way time, of the one percentile that `options` choose."""
    port = free_port()
    command = ["env", "UCX_TLS=posix,cma,self", *settings.split(), folder / "ucx_perftest", "-p", port]
    with serving(port, *command, "-c", SERVER_CPU):
        report = output_of(*command, "-c", CLIENT_CPU, "127.0.0.1", "-t", *options.split(), "-s", size, "-n", count,
                           "-w", count // 5, "-f", "-v")
    columns = [float(column) for column in report.split()[-1].split(",")]
    return {"rtt_p50_us": 2 * columns[1], "rtt_p99_us": 2 * columns[1], "messages_per_s": columns[-1],
            "bytes_per_s": columns[-1] * size}


def ucx_round_trips(options: str = "") -> dict[str, Run]:
    return {f"{version}, {test}": functools.partial(ucx_test, folder, "", f"{test} {options}", 64, 100_000)
            for version, folder in ucx_releases().items() for test in ("tag_lat", "ucp_am_lat")}


def ucx_streams(size: int) -> dict[str, Run]:
    """Each release, message API and setting that may be the best for that size.

    An active message's handler copies the bytes out only with -y, which Debian's release lacks. For 64 bytes, UCX may
    do without that.
    """
    eager = "UCX_RNDV_THRESH=inf"
    settings = {"defaults": ""}
    if size >= 4096:
        settings |= {"no rendezvous": eager, "always rendezvous": "UCX_RNDV_THRESH=0"}
        settings |= {f"no rendezvous, {kib} KiB segments": f"{eager} UCX_MM_SEG_SIZE={kib}k UCX_MM_FIFO_SIZE={slots}"
                     for kib, slots in ((32, 32), (63, 64))}
    elif size > 64:
        settings |= {"longer slots": f"UCX_MM_FIFO_ELEM_SIZE={size + 128}"}
    count = max(min(400_000, (3 << 29) // size), 10)
    return {f"{version}, {test.split()[0]}, {name}": functools.partial(ucx_test, folder, setting, test, size, count)
            for version, folder in ucx_releases().items() for name, setting in settings.items()
            for test in ("tag_bw", "ucp_am_bw" if size <= 64 else "ucp_am_bw -y")
            if folder == NEWEST_UCX or "-y" not in test}
