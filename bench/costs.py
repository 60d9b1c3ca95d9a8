"""What one 64-byte message costs to send and receive, in terms that hold on any device."""
import collections
import re
import subprocess
import tempfile

from runs import PROGRAMS, Figures, output_of

ROUND_TRIPS = 10_000
MESSAGES = 2 * ROUND_TRIPS


def instructions_and_allocations(options: list[str], function: str, name: str,
                                 *arguments: object) -> tuple[int, int, int]:
    """Of a function with all that it calls: the instructions outside the provider and in it, and the allocations."""
    with tempfile.NamedTemporaryFile("r") as report:
        output_of(PROGRAMS / "cqpoll", "mock", *options, "--", "valgrind", "-q", "--tool=callgrind",
                  "--fair-sched=yes", f"--callgrind-out-file={report.name}", f"--toggle-collect=*{function}*",
                  "--compress-strings=no", "--compress-pos=no", PROGRAMS / name, *arguments)
        text = report.read()
    instructions = int(re.findall(r"^totals: (.*)", text, re.M)[0])
    in_provider = allocations = 0
    for caller, calls in re.findall(r"^fn=([^\n]*)\n(.*?)(?=^fn=|\Z)", text, re.M | re.S):
        for callee, count, cost in re.findall(r"^cfn=(.*)\ncalls=(\d+).*\n\d+ (\d+)", calls, re.M):
            if callee.startswith("cqpoll::mock::verbs::") and "cqpoll::mock::" not in caller:
                in_provider += int(cost)
            if callee in ("malloc", "calloc", "realloc", "aligned_alloc") and int(cost) != 0:
                allocations += int(count)
    return instructions - in_provider, in_provider, allocations


def profile(depth: int) -> Figures:
    """The program's own handlers are counted."""
    counts = instructions_and_allocations([], "measured_echoes", "echo_one_thread", ROUND_TRIPS, depth)
    return {name: count / MESSAGES
            for name, count in zip(("instructions", "instructions in the mock", "allocations"), counts)}


def system_calls(depth: int) -> Figures:
    """Of the polling thread."""
    with tempfile.NamedTemporaryFile("r") as trace:
        output_of(PROGRAMS / "cqpoll", "mock", "--", "strace", "-o", trace.name, PROGRAMS / "echo_one_thread",
                  ROUND_TRIPS, depth)
        _, measured, _ = re.split(r"getppid\(.*\n", trace.read())
    return {"system calls": len(measured.splitlines()) / MESSAGES}


def trace_of(options: list[str], name: str, *arguments: object) -> str:
    command = [PROGRAMS / "cqpoll", "mock", "--trace", *options, "--", PROGRAMS / name, *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr


def traced(round_trips: int, depth: int) -> collections.Counter[str]:
    trace = trace_of([], "echo_one_thread", round_trips, depth)
    return collections.Counter({"send doorbells": trace.count(": ibv_post_send "),
                                "receive doorbells": trace.count(": ibv_post_srq_recv "),
                                "CQEs": trace.count(", SUCCESS")})


def costs(depth: int) -> Figures:
    """Set-up drops out of the difference between a long trace and a short one."""
    long, short = traced(2 * ROUND_TRIPS, depth), traced(ROUND_TRIPS, depth)
    return profile(depth) | system_calls(depth) | {name: (long[name] - short[name]) / MESSAGES for name in long}
