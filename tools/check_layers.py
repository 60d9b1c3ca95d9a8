"""Checks that includes go one way:  check_layers.py [ROOT]

A file may include only its own folder and the folders that LAYERS allows, and the includes may form no cycle. A header
and the source file beside it count as one unit. docs/architecture.md says what each layer is for.
"""
import collections
import graphlib
import pathlib
import re
import sys
from collections.abc import Iterator

PUBLIC = ["runtime/include", "transport/include"]
BELOW_BACKENDS = ["transport/backend_api", "transport/memory", "transport/wire", "runtime", *PUBLIC]
CORE = ["transport/setup", "transport/connection", "transport/bulk", "transport/lane", *BELOW_BACKENDS]
MOCK = ["mock_verbs/front", "mock_verbs/engine", "mock_verbs/fabric"]

# A file belongs to the first layer here that contains it. A * stands for one folder, and each such folder is a layer.
LAYERS: dict[str, list[str]] = {
    "runtime/include": [],
    "runtime": ["runtime/include"],
    "transport/include": ["runtime/include"],
    "transport/wire": ["runtime", *PUBLIC],
    "transport/memory": ["transport/wire", "runtime", *PUBLIC],
    "transport/backend_api": BELOW_BACKENDS,
    "transport/backends/rdma/*": ["transport/backends/rdma", *BELOW_BACKENDS],
    "transport/backends/*": BELOW_BACKENDS,
    "transport/backends": ["transport/backends/*", "transport/backends/rdma/*", *BELOW_BACKENDS],
    "transport/lane": BELOW_BACKENDS,
    "transport/bulk": ["transport/lane", *BELOW_BACKENDS],
    "transport/connection": ["transport/bulk", "transport/lane", *BELOW_BACKENDS],
    "transport/setup": CORE,
    "transport/brpc": ["transport/backends/rdma/verbs", *CORE],
    "transport/api": ["transport/brpc", "transport/backends", *CORE],
    "transport/flags": ["transport/backends", *CORE],
    "transport/adapters/stream": PUBLIC,
    "transport/adapters/*": ["transport/adapters/stream", *PUBLIC],
    "mock_verbs/include": [],
    "mock_verbs/fabric": [],
    "mock_verbs/engine": ["mock_verbs/fabric"],
    "mock_verbs/front": MOCK,
    "mock_verbs/verbs": MOCK,
    "mock_verbs/cm": ["mock_verbs/verbs", *MOCK],
    "mock_verbs/urma": MOCK,
    "mock_verbs/control": ["mock_verbs/include", "mock_verbs/fabric"],
    "mock_verbs/launcher": ["mock_verbs/fabric"],
    "mock_verbs/preload": [],
}
# The transport reaches these through runtime/poller_access.h.
PRIVATE_TO_RUNTIME = {"runtime/poller_core.h", "runtime/poller_threads.h", "runtime/inbox.h"}


def layer_of(path: str) -> tuple[str, str]:
    """Returns the layer's key in LAYERS and the layer's folder. Both are empty if the file is in no layer."""
    for layer in LAYERS:
        if match := re.match(f"({layer.replace('*', '[^/]+')})/", path):
            return layer, match[1]
    return "", ""


def may_include(path: str, header: str) -> bool:
    (layer, folder), (header_layer, header_folder) = layer_of(path), layer_of(header)
    if header in PRIVATE_TO_RUNTIME:
        return layer == "runtime"
    return header_folder == folder or not {header_layer, header_folder}.isdisjoint(LAYERS[layer])


def includes_by_file(root: pathlib.Path) -> dict[str, list[str]]:
    """Finds the project's own headers however an include names them, and gives each by its path from the root."""
    files = [path for top in ("runtime", "transport", "mock_verbs") for path in sorted((root / top).rglob("*"))
             if path.suffix in (".h", ".cc")]
    search_path = [root, *sorted({folder.parent for path in files for folder in path.parents
                                  if folder.match("include/cqpoll")})]

    def headers_of(path: pathlib.Path) -> Iterator[str]:
        for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.M):
            found = [folder / name for folder in (path.parent, *search_path) if (folder / name).is_file()]
            if found and found[0].resolve().is_relative_to(root):
                yield str(found[0].resolve().relative_to(root))

    return {str(path.relative_to(root)): list(headers_of(path)) for path in files}


def problems(root: pathlib.Path) -> Iterator[str]:
    units: dict[str, set[str]] = collections.defaultdict(set)
    for path, headers in includes_by_file(root).items():
        layer, folder = layer_of(path)
        if not layer:
            yield f"{path} is in no layer; move it, or add its folder to LAYERS in tools/check_layers.py"
            continue
        for header in headers:
            if not may_include(path, header):
                yield f"{path} includes {header}, which {folder}/ may not see"
            unit, included = path.rsplit(".", 1)[0], header.rsplit(".", 1)[0]
            if included != unit:
                units[included].add(unit)
    try:
        graphlib.TopologicalSorter(units).prepare()
    except graphlib.CycleError as cycle:
        yield "these units include each other: " + " <- ".join(reversed(cycle.args[1]))


if __name__ == "__main__":
    found = list(problems(pathlib.Path(sys.argv[1] if len(sys.argv) > 1 else ".").resolve()))
    sys.exit("\n".join(found) or None)
