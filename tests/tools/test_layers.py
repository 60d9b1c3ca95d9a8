"""The linter of includes must pass this tree, and find each kind of wrong include in a copy of it."""
import pathlib
import shutil
import sys
import tempfile

from command import SOURCE, CommandTest, run


def check(root):
    return run([sys.executable, "-B", SOURCE / "tools/check_layers.py", root])


class Layers(CommandTest):
    def check_with(self, path, header):
        with tempfile.TemporaryDirectory() as scratch:
            for top in ("runtime", "transport", "mock_verbs"):
                shutil.copytree(SOURCE / top, f"{scratch}/{top}")
            changed = pathlib.Path(scratch, path)
            changed.parent.mkdir(exist_ok=True)
            with changed.open("a") as file:
                print(f"#include {header}", file=file)
            return check(scratch)

    def test_this_tree_passes(self):
        self.assert_succeeds(check(SOURCE))

    def test_include_that_goes_the_wrong_way_is_named(self):
        for path, header in (("transport/backends/tcp/new.cc", '"transport/connection/endpoint.h"'),
                             ("transport/backends/shm/new.cc", '"transport/backends/tcp/tcp_link.h"'),
                             ("transport/backends/rdma/new.cc", '"verbs/verbs_port.h"'),
                             ("transport/setup/new.cc", '"../backends/providers.h"'),
                             ("transport/lane/new.cc", '"transport/connection/endpoint.h"'),
                             ("transport/lane/new.cc", '"runtime/poller_core.h"'),
                             ("transport/adapters/grpc/new.cc", '"transport/memory/ring.h"'),
                             ("transport/adapters/asio/new.cc", "<runtime/log.h>"),
                             ("runtime/new.cc", "<cqpoll/transport.h>"),
                             ("transport/api/new.cc", "<cqpoll/mock.h>")):
            with self.subTest(path=path, header=header):
                self.assert_fails_in_one_line(self.check_with(path, header), f"{path} includes ")

    def test_new_back_end_and_new_adapter_need_no_entry(self):
        self.assert_succeeds(self.check_with("transport/backends/shm/new.cc", '"transport/backend_api/provider.h"'))
        self.assert_succeeds(self.check_with("transport/adapters/grpc/new.cc", '"transport/adapters/stream/pipe.h"'))

    def test_cycle_inside_a_folder_is_named(self):
        self.assert_fails_in_one_line(self.check_with("transport/lane/lane.cc", '"transport/lane/shard.h"'),
                                      "transport/lane/shard")

    def test_file_in_no_layer_is_named(self):
        self.assert_fails_in_one_line(self.check_with("transport/new.cc", "<string>"), "in no layer")
