"""What bench/compare sets side by side. In each pair, both sides wait in the same way."""
import dataclasses
import functools

import runs
from runs import SECONDS, Run

P50, P99, RATE, BYTES = "rtt_p50_us", "rtt_p99_us", "messages_per_s", "bytes_per_s"
KIB, MIB = 1 << 10, 1 << 20


@dataclasses.dataclass(eq=False)
class Pair:
    work: str
    peer: str
    figure: str
    ours: Run
    theirs: Run | dict[str, Run]  # of several ways to run the peer, the best counts
    target: float | None = None  # for ours / theirs: at most for a time, and at least for a rate
    waiting: str = "spin"
    is_headline: bool = False
    is_slow: bool = False  # and so gets fewer rounds

    @property
    def is_time(self) -> bool:
        return self.figure in (P50, P99)


def echo(backend: str, *flags: str) -> Run:
    return functools.partial(runs.perf, backend, *flags)


def stream(backend: str, size: int, *flags: str, seconds: float = SECONDS) -> Run:
    return functools.partial(runs.perf, backend, "--pattern=stream", *flags, size=size, seconds=seconds)


def program(name: str, *arguments: str) -> Run:
    return functools.partial(runs.program, name, *arguments, SECONDS)


def bytes_beside_ucx(size: int, note: str = "", *flags: str) -> Pair:
    name = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"
    ours = stream("shm", size, *flags, seconds=0.3 if size >= 16 * MIB else SECONDS)
    return Pair(f"{name} stream{note}", "UCX", BYTES, ours, runs.ucx_streams(size), None if note else 1.2,
                is_headline=size in (KIB, MIB))


def shared_memory() -> list[Pair]:
    in_place = program("streams", "--urma_backend=shm", "--urma_shm_in_place_mb=8", "in_place")
    sleeping = echo("shm", "--urma_use_polling=false", "--urma_spin_us=0")
    return [
        Pair("64 B round trip", "UCX", P50, echo("shm"), runs.ucx_round_trips(), 0.9, is_headline=True),
        Pair("64 B round trip, p99", "UCX", P99, echo("shm"), runs.ucx_round_trips("-R 99"), is_headline=True),
        Pair("64 B round trip", "one cache line", P50, echo("shm"), lambda: {P50: runs.floor_us()}),
        Pair("64 B round trip, with wake-ups", "Asio on TCP", P50, sleeping, program("asio_echo", "tcp"),
             waiting="sleep"),
        Pair("64 B stream", "UCX", RATE, stream("shm", 64), runs.ucx_streams(64), 3, is_headline=True),
        *(bytes_beside_ucx(256 * 4 ** step) for step in range(9)),
        bytes_beside_ucx(128 * MIB, ", larger than the cache", "--urma_pool_limit_mb=1024"),
        Pair("1 MiB stream, read in place", "UCX", BYTES, in_place, runs.ucx_streams(MIB), 2, is_headline=True),
    ]


def other_back_ends() -> list[Pair]:
    raw = program("raw_verbs_echo")
    return [
        Pair("64 B round trip on verbs", "raw verbs", P50, echo("verbs"), raw, 1.08, is_headline=True),
        Pair("64 B round trip on verbs, p99", "raw verbs", P99, echo("verbs"), raw),
        Pair("64 B round trip on URMA", "verbs", P50, echo("urma"), echo("verbs"), 1.2),
        Pair("64 B round trip on our TCP", "sockperf", P50, echo("tcp"), runs.spinning_sockperf, is_slow=True),
    ]


def under_load(backend: str) -> list[Pair]:
    def threads(sender: str) -> Run:
        return program("sending_threads", f"--urma_backend={backend}", sender)

    def streams(variant: str) -> Run:
        return program("streams", f"--urma_backend={backend}", variant)

    def ten_seconds(*flags: str) -> Run:
        return functools.partial(runs.perf, backend, *flags, seconds=10, warms_up=False)

    def busy(depth: int, target: float | None) -> Pair:
        many = functools.partial(runs.perf, backend, "--pattern=stream", f"--depth={depth}", "--connections=1000",
                                 seconds=1.5, warms_up=False)
        return Pair(f"64 B on 1,000 connections, {depth:,} in flight on each, {backend}", "one connection", RATE, many,
                    stream(backend, 64, f"--depth={depth}"), target, is_slow=True)

    return [
        Pair(f"64 B from an application thread, {backend}", "from the poller", RATE, threads("thread"),
             threads("poller"), 0.5),
        Pair(f"64 B round trip beside a 4 MiB stream, p99, {backend}", "alone", P99, streams("both"),
             streams("echo"), 20),
        Pair(f"That stream, {backend}", "alone", BYTES, streams("both"), streams("stream"), 0.7),
        Pair(f"64 B round trip with 10,000 idle, p99 of 10 s, {backend}", "none idle", P99,
             ten_seconds("--idle_connections=10000"), ten_seconds(), 1.2, is_slow=True),
        busy(32, 0.5),
        busy(2048, 0.5),
    ]


def adapters() -> list[Pair]:
    protobuf = program("protobuf_echo", "verbs")
    return [
        Pair("Asio, driven, on verbs", "plain transport", P50, program("asio_echo", "driven"), echo("verbs"), 1.5),
        Pair("The same with a timer", "plain transport", P50, program("asio_echo", "driven_with_timer"), echo("verbs")),
        Pair("Asio, driven, on shm", "Asio on TCP", P50, program("asio_echo", "driven_on_shm"),
             program("asio_echo", "tcp_spinning")),
        Pair("Asio with a poller thread, on shm", "Asio on TCP", P50, program("asio_echo", "thread_on_shm"),
             program("asio_echo", "tcp"), waiting="sleep"),
        Pair("Protobuf call on verbs", "plain transport", P50, protobuf, echo("verbs"), 1.8),
        Pair("Protobuf call on shm", "the same on our TCP", P50, program("protobuf_echo", "shm"),
             program("protobuf_echo", "tcp")),
        Pair("Thrift call on shm", "Thrift on TCP", P50, program("thrift_echo", "shm"), program("thrift_echo", "tcp"),
             waiting="sleep"),
    ]


def attachments() -> list[Pair]:
    def variant(name: str, backend: str = "verbs") -> Run:
        return functools.partial(runs.program, "attachments", f"--urma_backend={backend}", name, 0.3)

    plain = variant("plain")
    return [
        Pair("Attachment of a request, on verbs", "plain transport", BYTES, variant("put"), plain, 0.9),
        Pair("Attachment of a reply, on verbs", "plain transport", BYTES, variant("get"), plain, 0.9),
        Pair("Attachment on brpc's wire, on verbs", "plain transport", BYTES, variant("put_on_brpc_wire"), plain, 0.9),
        Pair("64 B call beside attachments, p99", "one attachment", P99, variant("small_beside_put"),
             lambda: {P99: variant("put")()[P50]}),
    ]


def by_table() -> dict[str, list[Pair]]:
    return {"Shared memory": shared_memory(), "Other back ends": other_back_ends(),
            "Under load": under_load("verbs") + under_load("shm"), "Adapters": adapters(),
            "Attachments": attachments()}
