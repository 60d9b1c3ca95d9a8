"""Outside projects on the release build's .deb, and on a copy of the source. tools/test-package.sh runs it."""
import concurrent.futures
import json
import os
import pathlib
import shutil
import subprocess
import tempfile

from command import BIN, SOURCE, CommandTest, run


class Outside(CommandTest):
    def setUp(self):
        self.scratch = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def do(self, *command, **more):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **more)
        return self.assert_succeeds(result)

    def build(self, project, *options):
        folder = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
        self.do("cmake", "-GNinja", "-S", SOURCE / "examples" / project, "-B", folder, *options)
        self.do("cmake", "--build", folder, "-j", os.cpu_count())
        return folder

    def assert_echoes(self, folder):
        self.assertIn("0 tests failed out of 2", self.do("ctest", "--test-dir", folder, "--output-on-failure"))

    def configure(self, lines, *options, **more):
        folder = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
        (folder / "CMakeLists.txt").write_text(f"cmake_minimum_required(VERSION 3.25)\nproject(p CXX)\n{lines}\n")
        return run(["cmake", "-GNinja", "-S", folder, "-B", folder / "build", *options], **more)

    def without(self, *names):
        """An environment in which pkg-config finds all else."""
        folder = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
        for place in self.do("pkg-config", "--variable=pc_path", "pkg-config").strip().split(":"):
            for module in pathlib.Path(place).glob("*.pc"):
                if not module.name.startswith(names):
                    shutil.copy(module, folder)
        return {**os.environ, "PKG_CONFIG_LIBDIR": str(folder)}


class Package(Outside):
    @classmethod
    def setUpClass(cls):
        root = pathlib.Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        subprocess.run(["cpack", "-B", root / "deb"], cwd=BIN.parent, check=True, stdout=subprocess.DEVNULL)
        subprocess.run(["dpkg-deb", "-x", *root.glob("deb/cqpoll_*.deb"), root], check=True)
        cls.prefix = (root / "usr").rename(root / "some where")
        cls.found = f"-DCMAKE_PREFIX_PATH={cls.prefix}"

    def test_it_shadows_no_library_and_names_no_folder_of_the_build(self):
        self.assertEqual({path.parent for path in self.prefix.rglob("libibverbs*")}, {self.prefix / "lib/cqpoll/mock"})
        self.assertEqual(list(self.prefix.rglob("urma_api.h")), [])
        for path in self.prefix.rglob("*"):
            if path.suffix in (".cmake", ".pc", ".h") and path.is_file():
                self.assertNotIn(str(SOURCE), path.read_text(), path)
            elif path.is_file() and path.read_bytes().startswith(b"\x7fELF"):
                self.assertNotIn(str(SOURCE), self.do("readelf", "-d", path), path)

    def test_find_package(self):
        self.assert_echoes(self.build("outside", self.found))

    def test_control_api_of_the_mock(self):
        folder = self.build("lost_wakeup", self.found)
        self.assertIn("PASSED  ] 2 tests", self.do(folder / "lost_wakeup_test"))
        self.do(self.prefix / "bin/cqpoll", "mock", "--strict", "--", folder / "lost_wakeup")

    def test_pkg_config_with_clang(self):
        link = self.scratch / "prefix"
        link.symlink_to(self.prefix)
        modules = ["cqpoll-protobuf", "cqpoll-thrift", "cqpoll-asio", "cqpoll-flags"]
        flags = self.do("pkg-config", "--cflags", "--libs", *modules,
                        env={**os.environ, "PKG_CONFIG_PATH": f"{link}/lib/pkgconfig"})
        self.do("clang++", "-std=c++20", SOURCE / "examples/echo.cc", "-o", self.scratch / "echo", *flags.split())
        self.do(self.prefix / "bin/cqpoll", "mock", "--", self.scratch / "echo", "--urma_backend=verbs")

    def test_pkg_config_for_the_control_api_of_the_mock(self):
        link = self.scratch / "prefix"
        link.symlink_to(self.prefix)
        flags = self.do("pkg-config", "--cflags", "--libs", "libibverbs", "cqpoll-mock_control", "gtest_main",
                        env={**os.environ, "PKG_CONFIG_PATH": f"{link}/lib/pkgconfig"})
        self.do("g++", "-std=c++20", SOURCE / "examples/lost_wakeup/wait_test.cc", "-o", self.scratch / "test",
                *flags.split())
        self.assertIn("PASSED  ] 2 tests", self.do(self.scratch / "test"))

    def test_component_whose_library_is_missing_takes_no_other_with_it(self):
        wanted = "find_package(cqpoll REQUIRED COMPONENTS protobuf {} thrift)"
        environment = self.without("thrift")
        self.assert_succeeds(self.configure(wanted.format("OPTIONAL_COMPONENTS"), self.found, env=environment))
        refused = self.configure(wanted.format(""), self.found, env=environment)
        self.assertIn("component thrift needs thrift", " ".join(refused.stderr.split()))
        self.assert_succeeds(self.configure(wanted.format(""), self.found))

    def test_each_header_is_installed_and_compiles_alone(self):
        installed = {path.relative_to(self.prefix / "include") for path in self.prefix.glob("include/**/*.h")}
        folders = [folder for part in ("mock_verbs", "runtime", "transport", "transport/flags", "transport/adapters/*")
                   for folder in SOURCE.glob(f"{part}/include")]
        public = {path.relative_to(folder) for folder in folders for path in folder.rglob("*.h")}
        self.assertEqual(public - installed, {pathlib.Path("cqpoll/grpc.h"), pathlib.Path("cqpoll/urma_source.h")})
        public.remove(pathlib.Path("cqpoll/grpc.h"))  # which Debian's gRPC is too old for

        def compile_alone(job):
            compiler, header = job
            self.do(compiler, "-std=c++20", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", "-xc++", "-",
                    "-I", self.prefix / "include", "-I", SOURCE / "runtime/include" if header not in installed else ".",
                    "-isystem", SOURCE / "mock_verbs/urma/include", input=f"#include <{header}>\n")

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_alone, [(compiler, header) for compiler in ("g++", "clang++") for header in public]))


class Subproject(Outside):
    def test_fetch_content_and_then_its_shared_libraries_with_source_and_build_gone(self):
        repository = self.scratch / "repository"
        shutil.copytree(SOURCE, repository, ignore=shutil.ignore_patterns(".git", "build"))
        for command in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "All"]):
            self.do("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=repository)
        folder = self.build("outside", f"-DCQPOLL_URL=file://{repository}", "-DBUILD_SHARED_LIBS=ON",
                            "-DCQPOLL_INSTALL=ON", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
        self.assert_echoes(folder)
        compiled = json.loads((folder / "compile_commands.json").read_text())
        commands = {each["file"]: each["command"] for each in compiled}
        self.assertEqual([file for file in commands if "/tests/" in file or "/bench/" in file], [])
        self.assertNotRegex(commands[str(SOURCE / "examples/asio_echo.cc")], r" -(W|O|f|DNDEBUG)")

        self.do("cmake", "--install", folder, "--prefix", self.scratch / "first")
        prefix = (self.scratch / "first").rename(self.scratch / "prefix")
        shutil.rmtree(folder)
        shutil.rmtree(repository)
        self.assertTrue(list(prefix.glob("lib/libcqpoll_transport.so.*")))
        self.assert_echoes(self.build("outside", f"-DCMAKE_PREFIX_PATH={prefix}"))

    def test_missing_library_turns_off_only_its_adapter(self):
        lines = f"""add_subdirectory({SOURCE} cqpoll)
            if(TARGET cqpoll::thrift OR NOT TARGET cqpoll::protobuf)
              message(FATAL_ERROR "the wrong adapters")
            endif()"""
        said = self.assert_succeeds(self.configure(lines, env=self.without("thrift")))
        self.assertIn("Leaving out cqpoll::thrift", said)

    def test_grpc_that_is_too_old_is_left_out_with_a_message(self):
        environment = self.without("grpc")
        module = pathlib.Path(environment["PKG_CONFIG_LIBDIR"], "grpc++.pc")
        module.write_text("Name: g\nDescription:\nVersion: 1.51.1\n")
        said = self.assert_succeeds(self.configure(f"add_subdirectory({SOURCE} cqpoll)", env=environment))
        self.assertIn("Leaving out cqpoll::grpc, which needs grpc++>=1.80", said)

    def test_runtime_needs_neither_rdma_core_nor_boost(self):
        lines = f"""add_subdirectory({SOURCE} cqpoll)
            if(TARGET cqpoll::transport OR NOT TARGET cqpoll::runtime)
              message(FATAL_ERROR "the wrong parts")
            endif()"""
        environment = self.without("libibverbs", "librdmacm")
        self.assert_succeeds(self.configure(lines, "-DCMAKE_DISABLE_FIND_PACKAGE_Boost=ON", "-DCQPOLL_INSTALL=ON",
                                            env=environment))
        refused = self.configure(lines, "-DCQPOLL_REQUIRE=transport", env=environment)
        self.assertIn("cqpoll::transport needs libibverbs", " ".join(refused.stderr.split()))
