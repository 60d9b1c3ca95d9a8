"""conda-forge's RDMA programs, unchanged, on the mock. tools/test-conda.sh names their environment in CQPOLL_CONDA."""
import os
import pathlib
import sys

from command import on_mock, run
from program_pairs import PairTest

CONDA = pathlib.Path(os.environ["CQPOLL_CONDA"])


class CondaPrograms(PairTest):
    def test_every_symbol_of_the_real_libraries_is_there(self):
        for name in ("libibverbs", "librdmacm"):
            self.check_symbols(CONDA / f"lib/{name}.so", name)

    def test_every_provider_library_loads(self):
        libraries = [CONDA / f"lib/lib{name}.so.1" for name in ("efa", "hns", "mana", "mlx4", "mlx5", "fabric")]
        script = "import ctypes, os, sys; [ctypes.CDLL(path, os.RTLD_NOW) for path in sys.argv[1:]]"
        self.assert_succeeds(run(on_mock(sys.executable, "-c", script, *libraries)))

    def test_ibv_devinfo(self):
        result = run(on_mock(CONDA / "bin/ibv_devinfo", "-v", options=["--require-device"]))
        for expected in ("mock0", "PORT_ACTIVE", "::ffff:127.0.0.1, RoCE v2"):
            self.assertIn(expected, self.assert_succeeds(result))
        self.assertEqual(result.stderr, "")

    def test_pingpongs(self):
        for kind in ("rc", "ud"):
            self.check_pingpong(CONDA / f"bin/ibv_{kind}_pingpong")

    def test_rping(self):
        self.check_rping(CONDA / "bin/rping", [])

    def test_ucx(self):
        """UCX's strong fence reads with a key that only mlx5 has, and fails on Soft-RoCE as it does here."""
        self.check_ucx(CONDA / "bin/ucx_perftest", UCX_FENCE_MODE="weak")

    def test_libfabric(self):
        """conda-forge has the library but not the program. The library path also hides the mock's folder."""
        self.check_fi_pingpong("verbs;ofi_rxm", "rdm", "env", f"LD_LIBRARY_PATH={CONDA}/lib")
