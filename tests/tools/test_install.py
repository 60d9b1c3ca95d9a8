import pathlib
import tempfile

from command import BIN, SOURCE, CommandTest, needs_plain_build, run


@needs_plain_build
class Installed(CommandTest):
    def test_outside_project_uses_the_mock_from_a_moved_prefix(self):
        with tempfile.TemporaryDirectory() as scratch:
            first, prefix, build = (pathlib.Path(scratch, name) for name in ("first", "prefix", "build"))
            # As `cmake --install` does, but without leaving a manifest in the build folder, which may be another's.
            script = pathlib.Path(scratch, "install.cmake")
            script.write_text((BIN.parent / "cmake_install.cmake").read_text().rsplit("file(WRITE", 1)[0])
            self.assert_succeeds(run(["cmake", f"-DCMAKE_INSTALL_PREFIX={first}", "-P", script]))
            first.rename(prefix)
            self.assertEqual(list(prefix.glob("lib/libibverbs*")), [])
            self.assert_succeeds(run(["cmake", "-GNinja", "-S", SOURCE / "examples/lost_wakeup", "-B", build,
                                      f"-DCMAKE_PREFIX_PATH={prefix}"]))
            self.assert_succeeds(run(["cmake", "--build", build]))
            self.assertIn("PASSED  ] 2 tests", self.assert_succeeds(run([build / "lost_wakeup_test"])))
            self.assert_succeeds(run([prefix / "bin/cqpoll", "mock", "--strict", "--", build / "lost_wakeup"]))
