"""Today's build against the last release. tools/test-compatibility.sh builds both, and runs this."""
import contextlib
import dataclasses
import itertools
import json
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import unittest

from command import BIN, PATIENCE, SOURCE, CommandTest, run, started

RELEASED = pathlib.Path(os.environ["CQPOLL_RELEASED"])
RELEASED_EXAMPLES = RELEASED / "source/examples"
BACKENDS = ("verbs", "urma", "tcp")
MOCK_FOLDER = "lib/cqpoll/mock"
URMA_MODULE = "libcqpoll_urma-*.so"

SCRATCH = pathlib.Path(unittest.enterModuleContext(tempfile.TemporaryDirectory())).resolve()
PREFIX = SCRATCH / "prefix"  # where today's build is installed
ON_TODAY = SCRATCH / "on_today"  # where the peer and the released examples are built on that installation


@dataclasses.dataclass
class Version:
    name: str
    programs: dict[str, pathlib.Path]
    module_folder: pathlib.Path


OLD = Version("released",
              {"cqpoll": RELEASED / "build/cqpoll/bin/cqpoll", "peer": RELEASED / "build/compatibility_peer"},
              SCRATCH / "released_module")
NEW = Version("today's",
              {"cqpoll": PREFIX / "bin/cqpoll", "peer": ON_TODAY / "compatibility_peer"},
              PREFIX / MOCK_FOLDER)
ROLES = ((OLD, NEW), (NEW, OLD))  # client, server


def do(*command):
    """Runs a step that may take as long as a build does."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise AssertionError(f"{' '.join(result.args)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def configure_on_today(project, folder, *options):
    do("cmake", "-GNinja", "-S", project, "-B", folder, f"-DCMAKE_PREFIX_PATH={PREFIX}", *options)


def build(folder, *options):
    do("cmake", "--build", folder, "-j", os.cpu_count(), *options)


def on_todays_mock(*command, options=()):
    return [str(word) for word in (PREFIX / "bin/cqpoll", "mock", "--strict", *options, "--", *command)]


def setUpModule():
    do("cmake", "--install", BIN.parent, "--prefix", PREFIX)

    # The released module gets a folder of its own, as the released mock lies beside it and must not be found.
    OLD.module_folder.mkdir()
    [module] = (RELEASED / "build/cqpoll" / MOCK_FOLDER).glob(URMA_MODULE)
    shutil.copy(module, OLD.module_folder)

    # These two files are for own_jfc. tests/compatibility/examples.cmake says why the package lacks them.
    urma_source = SCRATCH / "urma_source"
    (urma_source / "cqpoll").mkdir(parents=True)
    shutil.copy(SOURCE / "runtime/include/cqpoll/urma_source.h", urma_source / "cqpoll")
    shutil.copy(BIN.parent / "runtime/libcqpoll_urma_source_on_mock.a", urma_source)

    configure_on_today(SOURCE / "tests/compatibility", ON_TODAY, "-DLIBRARY=installed",
                       f"-DRELEASED_SOURCE={RELEASED / 'source'}", f"-DURMA_SOURCE={urma_source}")


class Side:
    """One process of either version, on today's mock.

    The layout of the mock's shared memory is private, so both sides need the same mock library. The interface to the
    URMA module is private too, so each side needs its own version's module. Both modules may have one file name, and
    the launcher puts today's first on the library path; so the path is set again inside the launch.
    """

    def __init__(self, version, program, *arguments, fabric="shared", options=()):
        self.version = version
        self.loader_logs = pathlib.Path(tempfile.mkdtemp(dir=SCRATCH))
        self.command = on_todays_mock(
            "env", f"LD_LIBRARY_PATH={version.module_folder}:{PREFIX / MOCK_FOLDER}",
            "LD_DEBUG=files", f"LD_DEBUG_OUTPUT={self.loader_logs}/log", version.programs[program], *arguments,
            options=[f"--fabric=compatibility-{os.getpid()}-{fabric}", *options])

    def folders_loaded_from(self, pattern):
        log = "".join(path.read_text() for path in self.loader_logs.iterdir())
        libraries = map(pathlib.Path, re.findall(r"calling init: (.*)", log))
        return {library.parent for library in libraries if library.match(pattern)}


class TwoVersions(CommandTest):
    def assert_ends_cleanly(self, server):
        _, complaints = server.communicate(timeout=PATIENCE)
        self.assertEqual(server.returncode, 0, complaints)

    def assert_loaded_the_right_libraries(self, side, backend):
        self.assertEqual(side.folders_loaded_from("libibverbs.so*"), {PREFIX / MOCK_FOLDER})
        if backend == "urma":
            self.assertEqual(side.folders_loaded_from(URMA_MODULE), {side.version.module_folder})


class Perf(TwoVersions):
    @contextlib.contextmanager
    def listener(self, version, backend, *flags, **placement):
        side = Side(version, "cqpoll", "perf", "--listen=127.0.0.1:0", *flags, **placement)
        with started(side.command) as server:
            said = ""
            while "listening on" not in said:
                line = server.stderr.readline()
                self.assertTrue(line, f"the server ended before it listened: {said}")
                said += line
            yield said.split()[-1]
            server.terminate()
            self.assert_ends_cleanly(server)
        self.assert_loaded_the_right_libraries(side, backend)

    def measure(self, version, address, backend, *flags, **placement):
        side = Side(version, "cqpoll", "perf", f"--connect={address}", "--seconds=0.2", "--verify", "--json", *flags,
                    **placement)
        result = json.loads(self.assert_succeeds(run(side.command)))
        self.assertEqual((result["backend"], result["errors"]), (backend, 0))
        self.assertGreater(result["messages"], 0)
        self.assert_loaded_the_right_libraries(side, backend)

    def check_every_load(self, backends, *more_flags):
        loads = (["--size=64"], ["--size=1M"], ["--pattern=stream", "--size=64"], ["--pattern=stream", "--size=100K"])
        for (client, server), backend in itertools.product(ROLES, backends):
            flags = [f"--urma_backend={backend}", *more_flags]
            with self.subTest(client=client.name, backend=backend), self.listener(server, backend, *flags) as address:
                for load in loads:
                    self.measure(client, address, backend, *flags, *load)

    def test_echo_and_stream_on_each_back_end(self):
        self.check_every_load(BACKENDS)

    def test_echo_and_stream_with_a_receive_queue_for_each_connection(self):
        self.check_every_load(("verbs", "urma"), "--urma_shared_receives=false")

    def test_automatic_choice_takes_the_first_back_end_that_both_have(self):
        cases = (("auto", "auto", "verbs"), ("auto", "urma", "urma"), ("urma", "auto", "urma"),
                 ("auto", "tcp", "tcp"), ("tcp", "auto", "tcp"))
        for (client, server), (client_wants, server_wants, chosen) in itertools.product(ROLES, cases):
            with self.subTest(client=client.name, client_wants=client_wants, server_wants=server_wants), \
                    self.listener(server, chosen, f"--urma_backend={server_wants}") as address:
                self.measure(client, address, chosen, f"--urma_backend={client_wants}")

    def test_list_with_shm_takes_the_next_back_end_with_a_released_peer(self):
        cases = (("shm,verbs,tcp", "auto", "verbs"), ("shm,verbs", "verbs", "verbs"), ("shm,tcp", "auto", "tcp"),
                 ("shm,verbs,urma", "urma", "urma"), ("verbs,shm,urma", "urma", "urma"))
        for (client, server), (new_wants, old_wants, chosen) in itertools.product(ROLES, cases):
            flags = {version.name: f"--urma_backend={wants}" for version, wants in ((NEW, new_wants), (OLD, old_wants))}
            with self.subTest(client=client.name, new_wants=new_wants), \
                    self.listener(server, chosen, flags[server.name]) as address:
                self.measure(client, address, chosen, flags[client.name], "--connections=2")

    def test_shm_alone_is_refused_with_the_reason_by_a_released_server(self):
        with self.listener(OLD, "verbs") as address:
            client = Side(NEW, "cqpoll", "perf", f"--connect={address}", "--urma_backend=shm")
            self.assert_fails_in_one_line(run(client.command), "does not have")

    def test_path_that_the_release_expects_is_kept_although_another_is_nearer(self):
        # Today's client would rather take b, whose GID the socket uses, and on URMA would rather take CTP.
        machines = {"verbs": "[device a]\n[port 1]\ngid 0 = 2001:db8::1\n[device b]",
                    "urma": "[device a]\napi = urma\npath = both"}
        for (client, server), (backend, text) in itertools.product(ROLES, machines.items()):
            (SCRATCH / "machine.ini").write_text(text)
            options, flag = [f"--machine={SCRATCH / 'machine.ini'}"], f"--urma_backend={backend}"
            with self.subTest(client=client.name, backend=backend), \
                    self.listener(server, backend, flag, "--listen=127.0.0.2:0", options=options) as address:
                self.measure(client, address, backend, flag, "--connections=3", options=options)

    def test_doctor_tries_the_paths_to_a_released_listener(self):
        with self.listener(OLD, "verbs") as address:
            doctor = Side(NEW, "cqpoll", "doctor", "--json", "--urma_device=mock0:1:1", f"--peer={address}")
            [path] = json.loads(self.assert_succeeds(run(doctor.command)))["peer"]["paths"]
        self.assertEqual((path["small"], path["large"]), ("passed", None))

    def test_automatic_choice_falls_back_to_tcp_between_two_fabrics(self):
        for client, server in ROLES:
            with self.subTest(client=client.name), self.listener(server, "tcp") as address:
                self.measure(client, address, "tcp", "--urma_peer_timeout_ms=4000", fabric="other")


class Peer(TwoVersions):
    def converse(self, client, server, backend):
        server_side = Side(server, "peer", f"--urma_backend={backend}", "serve")
        with started(server_side.command, stdin=subprocess.PIPE) as process:
            addresses = process.stdout.readline().split()
            if not addresses:
                self.fail(f"the server ended before it listened: {process.stderr.read()}")
            client_side = Side(client, "peer", f"--urma_backend={backend}", "call", *addresses)
            said = self.assert_succeeds(run(client_side.command))
            self.assert_ends_cleanly(process)
        for side in (client_side, server_side):
            self.assert_loaded_the_right_libraries(side, backend)
        return dict(line.split(": ", 1) for line in said.splitlines())

    def test_calls_reads_and_writes_on_each_back_end(self):
        build(ON_TODAY, "--target", "compatibility_peer")
        for (client, server), backend in itertools.product(ROLES, BACKENDS):
            with self.subTest(client=client.name, backend=backend):
                self.assertEqual(self.converse(client, server, backend), {
                    "back end of calls": backend, "empty call": "same", "small call": "same", "large call": "same",
                    "failing call": "call_failed, failed on request", "refused call": "no_such_method, not run",
                    "back end of operations": backend, "read": "same", "write": "same", "close": "graceful"})


class ReleasedExamples(CommandTest):
    def build_project(self, name):
        configure_on_today(RELEASED_EXAMPLES / name, SCRATCH / name)
        build(SCRATCH / name)
        return SCRATCH / name

    def test_each_program(self):
        build(ON_TODAY)
        names = {path.stem for path in RELEASED_EXAMPLES.glob("*.cc")}
        names.remove("asio_echo")  # test_outside builds and runs it
        for name in sorted(names):
            with self.subTest(name):
                self.assert_succeeds(run(on_todays_mock(ON_TODAY / f"example_{name}")))

    def test_outside(self):
        report = do("ctest", "--test-dir", self.build_project("outside"), "--output-on-failure", "--timeout", PATIENCE)
        self.assertIn("0 tests failed out of 2", report)

    def test_lost_wakeup(self):
        folder = self.build_project("lost_wakeup")
        self.assertIn("PASSED  ] 2 tests", self.assert_succeeds(run([folder / "lost_wakeup_test"])))
        self.assert_succeeds(run(on_todays_mock(folder / "lost_wakeup")))
