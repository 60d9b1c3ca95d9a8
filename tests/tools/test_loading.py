"""However a program finds libibverbs, librdmacm or liburma, it gets the mock."""
import json
import os
import pathlib
import shutil
import sys
import tempfile

from command import BIN, CQPOLL, CommandTest, on_mock, run

# Each library's soname, a function of it that lists the devices, and the symbol version of that function.
LIBRARIES = [("libibverbs.so.1", "ibv_get_device_list", "IBVERBS_1.1"),
             ("librdmacm.so.1", "rdma_get_devices", "RDMACM_1.0"),
             ("liburma.so.0", "urma_get_device_list", None)]

DECOY = "int urma_init(void* p) { return 0; } void* LIST(int* count) { *count = 0; return 0; }"
COUNTER = """
int urma_init(void*);
void* LIST(int*);
int count_devices(void) { int count = 0; INIT; LIST(&count); return count; }
int main(void) { return count_devices() == 1 ? 0 : 1; }
"""
OPENER = """
#include <dlfcn.h>
int main(int argc, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW | (argc > 2 ? RTLD_DEEPBIND : 0));
  int (*init)(void*) = dlsym(library, "urma_init");
  void* (*list)(int*) = dlsym(library, "LIST");
  int (*count_devices)(void) = dlsym(library, "count_devices");
  int count = 0;
  if (library == 0) return 2;
  if (count_devices) return count_devices() == 1 ? 0 : 1;
  if (init) init(0);
  list(&count);
  return count == 1 ? 0 : 1;
}
"""
BUFFERS = """
import ctypes as c, os
verbs = c.CDLL("libibverbs.so.1", use_errno=True)
for name in ("get_device_list", "open_device", "alloc_pd", "alloc_buf", "reg_buf_mr", "alloc_dmah"):
    getattr(verbs, "ibv_" + name).restype = type("Pointer", (c.c_void_p,), {})
context = verbs.ibv_open_device(c.cast(verbs.ibv_get_device_list(None), c.POINTER(c.c_void_p)).contents)
pd, buffer, speed = verbs.ibv_alloc_pd(context), c.c_void_p(), c.c_uint64()
start = verbs.ibv_alloc_buf(pd, c.c_size_t(8192), c.byref(buffer)).value
for length in (4096, 4097):
    region = verbs.ibv_reg_buf_mr(pd, buffer, c.c_void_p(start + 4096), c.c_size_t(length), 1)
    print(verbs.ibv_dereg_mr(region) if region else os.strerror(c.get_errno()))
verbs.ibv_free_buf(buffer)
print(verbs.ibv_query_port_speed(context, 1, c.byref(speed)), speed.value)
print(verbs.ibv_alloc_dmah(context, None).value, os.strerror(c.get_errno()))
"""


class Loading(CommandTest):
    def setUp(self):
        self.scratch = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))

    def compile(self, name, source, *options):
        command = ["cc", "-xc", "-", "-xnone", "-fPIC", "-o", self.scratch / name, *options]
        self.assert_succeeds(run(command, input=source))
        return self.scratch / name

    def compile_library(self, soname, source, version):
        (self.scratch / "versions").write_text(f"{version or ''} {{ global: *; }};")
        return self.compile(soname, source, "-shared", f"-Wl,-soname,{soname},--version-script={self.scratch}/versions")

    def assert_gets_the_mock(self, *command, launcher=CQPOLL):
        with self.subTest(command):
            self.assertEqual(run(command).returncode, 1, "without the mock, it should find the decoy")
            self.assert_succeeds(run([launcher, "mock", "--", *command]))

    def build_programs(self, soname, function, version):
        decoy = self.compile_library(soname, DECOY.replace("LIST", function), version)
        counter = COUNTER.replace("LIST", function).replace("INIT", "" if version else "urma_init(0)")
        rpath = f"-Wl,-rpath,{self.scratch},--disable-new-dtags"
        self.compile("rpath", counter, decoy, rpath)
        self.compile("runpath", counter, decoy, f"-Wl,-rpath,{self.scratch},--enable-new-dtags")
        self.compile("plain", counter, decoy)
        self.compile("plugin.so", counter, "-shared", decoy, rpath)
        self.compile("opener", OPENER.replace("LIST", function), "-Wl,-rpath,$ORIGIN,--enable-new-dtags")
        return decoy

    def test_every_way_to_find_each_library(self):
        opener = self.scratch / "opener"
        for soname, function, version in LIBRARIES:
            decoy = self.build_programs(soname, function, version)
            self.assert_gets_the_mock(self.scratch / "rpath")
            self.assert_gets_the_mock("env", "-u", "LD_LIBRARY_PATH", self.scratch / "runpath")
            self.assert_gets_the_mock("sh", "-c", f"LD_LIBRARY_PATH={self.scratch} {self.scratch}/plain")
            for name in (soname, decoy, shutil.copy(decoy, f"{decoy}.14.65.0")):
                self.assert_gets_the_mock("env", "-u", "LD_LIBRARY_PATH", opener, name)
            # The plug-in is found only if dlopen() still sees which program calls it.
            self.assert_gets_the_mock(opener, "plugin.so")
            self.assert_gets_the_mock(opener, "plugin.so", "deep")

    def test_from_a_folder_with_a_space_in_its_name(self):
        prefix = self.scratch / "some where"
        shutil.copytree(BIN.parent / "lib", prefix / "lib", symlinks=True)
        (prefix / "bin").mkdir()
        self.build_programs(*LIBRARIES[1])
        self.assert_gets_the_mock(self.scratch / "rpath", launcher=shutil.copy(CQPOLL, prefix / "bin"))

    def test_cqpoll_finds_its_urma_module_after_the_library_path_is_reset(self):
        command = ["env", "-u", "LD_LIBRARY_PATH", CQPOLL, "perf", "--seconds=0.05", "--json", "--urma_backend=urma"]
        self.assertEqual(json.loads(self.assert_succeeds(run(on_mock(*command))))["device"], "mockub0")

    def test_provider_libraries_of_any_rdma_core_load(self):
        for number in (25, 34, 57, 65, 80):
            names = [f"verbs_register_driver_{number}", "ibv_cmd_alloc_pd", "ibv_cmd_reg_mr_ex"]
            verbs = self.compile_library("libibverbs.so.1", "".join(f"void {name}(void) {{}}" for name in names),
                                         f"IBVERBS_PRIVATE_{number}")
            calls = "".join(f"void {name}(void); {name}();" for name in names)
            self.assert_succeeds(run(on_mock(self.compile("provider", f"int main(void) {{ {calls} }}", verbs))))

    def test_program_can_be_linked_with_the_mock_and_a_provider_library(self):
        source = "int mlx5dv_is_supported(void*); void** ibv_get_device_list(int*);" \
                 "int main(void) { return mlx5dv_is_supported(ibv_get_device_list(0)[0]); }"
        program = self.compile("both", source, f"-L{BIN.parent}/lib/cqpoll/mock", "-libverbs",
                               pathlib.Path(os.environ["CQPOLL_SYSTEM_VERBS"]).with_name("libmlx5.so"))
        self.assert_succeeds(run(on_mock(program)))

    def test_users_preloaded_library_can_wrap_the_mock(self):
        self.build_programs(*LIBRARIES[0])
        wrapper = self.compile("wrapper.so", "void ibv_get_device_list(void) { __builtin__exit(9); }", "-shared")
        self.assertEqual(run(on_mock(self.scratch / "rpath"), env={**os.environ, "LD_PRELOAD": wrapper}).returncode, 9)

    def test_mock_brings_no_cxx_library_into_a_process(self):
        maps = self.assert_succeeds(run(on_mock("cat", "/proc/self/maps")))
        self.assertIn("cqpoll/mock/libibverbs", maps)
        self.assertNotIn("libstdc++", maps)

    def test_calls_that_are_newer_than_the_installed_headers(self):
        self.assertEqual(self.assert_succeeds(run(on_mock(sys.executable, "-c", BUFFERS))).splitlines(),
                         ["0", "Invalid argument", "0 1000", "None Operation not supported"])
