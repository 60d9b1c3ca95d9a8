"""What the scripts do on systems other than this one, which stand-ins for its package tools describe."""
import os
import pathlib
import tempfile

from command import SOURCE, CommandTest, run

# The lists of packages are empty until the first update, as on a new system.
TOOLS = {"dpkg-query": 'case " $INSTALLED " in *" $4 "*) echo installed ;; *) exit 1 ;; esac',
         "apt-cache": '[ -f "$0.updated" ] && printf "%s\\n" $OFFERED',
         "apt-get": 'if [ $1 = update ]; then touch "${0%get}cache.updated"; else echo "$@" >&2; fi',
         "sudo": '[ "$1" = -n ] || "$@"'}


class Scripts(CommandTest):
    def boost_packages_asked_for(self, offered, installed=""):
        with tempfile.TemporaryDirectory() as folder:
            for name, body in TOOLS.items():
                pathlib.Path(folder, name).write_text(f"#!/bin/sh\n{body}\n")
                pathlib.Path(folder, name).chmod(0o755)
            environment = {**os.environ, "PATH": f"{folder}:{os.environ['PATH']}", "INSTALLED": installed,
                           "OFFERED": " ".join(f"libboost-json{release}-dev" for release in offered)}
            script = 'set -euo pipefail; source tools/packages.sh; need_packages "${build_packages[@]}"'
            result = run(["bash", "-c", script], cwd=SOURCE, env=environment)
        self.assert_succeeds(result)
        return [word for word in result.stderr.splitlines()[-1].split() if "boost" in word]

    def test_boost_is_found_under_the_names_of_each_system(self):
        for offered, release in [(["1.81"], "1.81"), (["", "1.83"], "1.83"), (["1.88", "", "1.83"], "1.83")]:
            self.assertEqual(self.boost_packages_asked_for(offered),
                             [f"libboost{release}-dev", f"libboost-json{release}-dev"])

    def test_boost_that_is_installed_is_kept(self):
        self.assertEqual(self.boost_packages_asked_for(["1.83", "1.88"], "libboost1.88-dev"), ["libboost-json1.88-dev"])

    def test_missing_micromamba_is_explained(self):
        with tempfile.TemporaryDirectory() as folder:
            for tool in ("bash", "dirname"):
                pathlib.Path(folder, tool).symlink_to(f"/bin/{tool}" if tool == "bash" else f"/usr/bin/{tool}")
            result = run([SOURCE / "tools/test-conda.sh"], env={"PATH": folder})
        self.assertEqual(result.returncode, 1)
        self.assertIn("micromamba-installation", result.stderr)
