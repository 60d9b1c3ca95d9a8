#!/usr/bin/env python3
"""What idle connections cost, on the mock's verbs and on shm: memory, descriptors, set-up time and CPU."""
import re
import subprocess

from runs import PROGRAMS, Figures, program

ENDS = 10_000
HARDWARE_CQE_BYTES = 64


def completion_queue_kib(backend: str) -> float:
    """As a NIC would have it, for each end of one poller's connections."""
    command = [PROGRAMS / "cqpoll", "mock", "--trace", "--", PROGRAMS / "cqpoll", "perf", f"--urma_backend={backend}",
               "--seconds=0.001", "--urma_spin_us=0", f"--idle_connections={ENDS}"]
    trace = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stderr
    entries = sum(map(int, re.findall(r"ibv_create_cq .* for (\d+) entries", trace)))
    return entries * HARDWARE_CQE_BYTES / 1024 / (2 * ENDS)


def figures_on(backend: str) -> Figures:
    many = program("idle_connections", backend, ENDS // 2, 0.01)  # both ends are in one process
    few = program("idle_connections", backend, 100, 10)
    # The mock keeps its CQs in shared memory, and those are counted at a NIC's size instead.
    memory = {"KiB of private memory, the mock's included": many["private_kib"],
              "KiB of shared memory, which both ends count": many["shared_kib"] if backend == "shm" else 0,
              "KiB of page tables": many["page_table_kib"],
              "KiB of CQ entries, at a NIC's 64 bytes each": completion_queue_kib(backend)}
    return memory | {"KiB in all": sum(memory.values()), "descriptors": many["descriptors_per_end"],
                     "µs to set up both ends, one connection at a time": 1e6 * many["set_up_s"] / (ENDS // 2),
                     "% of a core for 100 of them, in the default waiting mode": few["percent_of_a_core"] / 2}


def figures() -> dict[str, Figures]:
    return {backend: figures_on(backend) for backend in ("verbs", "shm")}


if __name__ == "__main__":
    for name, its_figures in figures().items():
        print(f"For each end on {name}:", *(f"  {value:.3g} {what}" for what, value in its_figures.items()), sep="\n")
