"""Measures cqpoll beside its peers on the same two CPUs, and reports near and far CPUs apart. Only ratios count."""
import argparse
import json
import math
import pathlib
import re
import statistics
from typing import Any

import pairs
import runs
import scale
from costs import costs
from rounds import DISTANCES, OURS, Samples, measure
from runs import Figures

Result = dict[str, Any]
UNITS = {pairs.P50: ("µs", 1.0), pairs.P99: ("µs", 1.0), pairs.RATE: ("million/s", 1e6), pairs.BYTES: ("GB/s", 1e9)}
HEADLINE_DEVICES = {"Shared memory": "shm", "Other back ends": "the mock"}


def summary(values: list[float]) -> Figures:
    ordered = sorted(values)
    return {"median": statistics.median(values), "lower_quartile": ordered[len(values) // 4],
            "upper_quartile": ordered[-1 - len(values) // 4], "count": len(values)}


def result_at(samples: Samples) -> Result | None:
    if (best := samples.best_of_peer()) is None:
        return None
    ours, theirs = samples.values[OURS], samples.values[best]
    return {"ours": summary(ours), "theirs": summary(theirs), "ratio": summary([a / b for a, b in zip(ours, theirs)]),
            "best_of_peer": best, "floor_us": statistics.median(samples.floors), "runs": samples.values}


def result_of(pair: pairs.Pair, samples: dict[str, Samples]) -> Result:
    return {"work": pair.work, "peer": pair.peer, "figure": pair.figure, "is_time": pair.is_time, "target": pair.target,
            "waiting": pair.waiting, "is_headline": pair.is_headline} | {
                distance: result_at(each) for distance, each in samples.items()}


def parts() -> Figures:
    report = runs.output_of(runs.PROGRAMS / "parts", "--benchmark_format=json", "--benchmark_min_time=0.1")
    return {each["name"]: each["cpu_time"] for each in json.loads(report)["benchmarks"]}


def table(heads: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *rows])


def cells_at(result: Result, distance: str) -> list[str]:
    if (at := result[distance]) is None:
        return ["not seen", ""]
    (unit, size), ratio = UNITS[result["figure"]], at["ratio"]
    return [f"{at['ours']['median'] / size:.3g}, {at['theirs']['median'] / size:.3g} {unit}",
            f"**{ratio['median']:.3g}** ({ratio['lower_quartile']:.3g} to {ratio['upper_quartile']:.3g})"]


def verdict(result: Result) -> str:
    if (target := result["target"]) is None:
        return ""
    ratios = {distance: result[distance]["ratio"]["median"] for distance in DISTANCES if result[distance]}
    missed = [where for where, ratio in ratios.items() if (ratio > target if result["is_time"] else ratio < target)]
    words = "met" if not missed else "missed" if len(missed) == len(ratios) else f"missed when {missed[0]}"
    return f"{'≤' if result['is_time'] else '≥'} {target}: {words}"


def row_of(result: Result) -> list[str]:
    return [result["work"], result["peer"], result["waiting"], *cells_at(result, "near"), *cells_at(result, "far"),
            verdict(result)]


def headline_of(result: Result, device: str) -> list[str]:
    """The worse of the two distances, rounded against cqpoll."""
    percents = [100 * result[distance]["ratio"]["median"] for distance in DISTANCES]
    claim = (f"at most {math.ceil(max(percents)) / 100:.2f} times the time" if result["is_time"] else
             f"at least {math.floor(min(percents)) / 100:.2f} times the rate")
    return [result["work"], device, result["peer"], claim]


def tables(results: Result) -> dict[str, str]:
    compared = {name: rows for name, rows in results["Pairs"].items() if rows}
    heads = ["Work", "Peer", "Both", "Near: ours, peer's", "Ratio", "Far: ours, peer's", "Ratio", "Target"]
    made = {name: table(heads, list(map(row_of, rows))) for name, rows in compared.items()}
    made["Best of UCX"] = table(["Work", "Near", "Far"], [
        [row["work"], *(row[distance]["best_of_peer"] if row[distance] else "" for distance in DISTANCES)]
        for row in compared.get("Shared memory", []) if row["peer"] == "UCX"])
    made["Headlines"] = table(["Work", "On", "Beside", "cqpoll, whether the cores are near or far"], [
        headline_of(row, HEADLINE_DEVICES[name]) for name, rows in compared.items() for row in rows
        if row["is_headline"] and row["near"] and row["far"]])
    if "Costs" in results:
        lone, packed = results["Costs"].values()
        made["Costs"] = table(["For each message", *results["Costs"]],
                              [[name, f"{lone[name]:.4g}", f"{packed[name]:.4g}"] for name in lone])
        made["Instructions"] = table(["Instructions to send and receive 64 B on verbs", *results["Costs"]], [
            ["With handlers, without the provider", f"{lone['instructions']:.0f}", f"{packed['instructions']:.0f}"]])
        made["Parts"] = table(["Benchmark", "ns"], [[name, f"{time:.1f}"] for name, time in results["Parts"].items()])
        on_verbs, on_shm = results["Idle"].values()
        made["Idle"] = table(["For each end of an idle connection", *results["Idle"]],
                             [[name, f"{on_verbs[name]:.3g}", f"{on_shm[name]:.3g}"] for name in on_verbs])
    return made


def replace_tables(page: pathlib.Path, by_name: dict[str, str]) -> None:
    for name, made in by_name.items():
        page.write_text(re.sub(rf"(<!-- {name} -->\n\n)(\|.*\n)*", lambda found: found[1] + made, page.read_text()))


def update_docs(results: Result) -> None:
    for page in ("README.md", "docs/performance.md"):
        replace_tables(pathlib.Path(page), tables(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/compare", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="for each pair, at each distance")
    parser.add_argument("--patience", type=float, default=60, metavar="SECONDS",
                        help="how long to wait for the other distance, which many machines never have")
    parser.add_argument("--json", type=pathlib.Path, default=pathlib.Path("build/compare.json"), help="where all goes")
    parser.add_argument("--resume", action="store_true", help="keep the runs in that file, and make the missing ones")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", metavar="WORDS", help="the pairs with these in 'WORK beside PEER'")
    choice.add_argument("--update-docs", action="store_true", help="rewrite the tables of the README and the manual")
    arguments = parser.parse_args()
    if runs.SERVER_CPU == runs.CLIENT_CPU or arguments.rounds < 1:
        parser.error("this needs two CPUs and at least one round")
    if arguments.update_docs and not runs.NEWEST_UCX.exists():
        parser.error("published figures need conda-forge's UCX too; install micromamba, and run this again")

    chosen = {name: [pair for pair in its_pairs if arguments.only in f"{pair.work} beside {pair.peer}"]
              for name, its_pairs in pairs.by_table().items()}
    if not any(chosen.values()):
        parser.error(f"no pair has {arguments.only!r} in its name")
    if arguments.resume and not arguments.json.exists():
        parser.error(f"there is no {arguments.json} to resume")
    rows = json.loads(arguments.json.read_text())["Pairs"].values() if arguments.resume else []
    earlier = {(row["work"], row["peer"], where): row[where] for each in rows for row in each for where in DISTANCES}
    samples = measure([pair for each in chosen.values() for pair in each], arguments.rounds, arguments.patience,
                      earlier)
    by_table = {name: [result_of(pair, samples[pair]) for pair in each] for name, each in chosen.items()}
    results: Result = {"UCX": list(runs.ucx_releases()), "Pairs": by_table}
    arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    if not arguments.only:
        results |= {"Costs": {"Alone": costs(1), "100 in flight": costs(100)}, "Parts": parts(),
                    "Idle": scale.figures()}
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(*tables(results).values(), f"UCX {' and '.join(results['UCX'])}. JSON: {arguments.json}", sep="\n")
    if arguments.update_docs:
        update_docs(results)


if __name__ == "__main__":
    main()
