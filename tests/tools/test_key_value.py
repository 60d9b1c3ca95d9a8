import contextlib
import re
import signal
import socket
import struct

from command import BIN, PATIENCE, CommandTest, on_mock, run, started

EXAMPLE = BIN / "example_key_value"


def field(number, value):
    """A protobuf field of less than 128 bytes, or a number below 128."""
    return bytes([number << 3, value]) if isinstance(value, int) else bytes([number << 3 | 2, len(value)]) + value


def call(connection, method, key, attachment=b""):
    """Makes a call on brpc's wire, and returns the reply's meta and what follows it."""
    meta = field(1, field(1, b"example.KeyValue") + field(2, method)) + field(4, 7) + field(5, len(attachment))
    body = meta + field(1, key) + attachment
    connection.sendall(b"PRPC" + struct.pack("!II", len(body), len(meta)) + body)
    _, body_size, meta_size = struct.unpack("!4sII", connection.recv(12, socket.MSG_WAITALL))
    reply = connection.recv(body_size, socket.MSG_WAITALL)
    return reply[:meta_size], reply[meta_size:]


class KeyValue(CommandTest):
    def test_value_is_read_while_the_replicas_leave(self):
        for backend in ("verbs", "tcp"):
            said = self.assert_succeeds(run(on_mock(EXAMPLE, f"--urma_backend={backend}", options=["--strict"])))
            lines = dict(line.split(": ", 1) for line in said.splitlines()[:6])
            for step in ("on brpc's wire", "with 3 up", "with 2 up", "with 1 up"):
                self.assertRegex(lines[step], r"^16777216 bytes, written by writer@127\.0\.0\.1:\d+$")
            self.assertEqual(lines["another key"], "not found")
            self.assertIn("safe to try again", lines["with 0 up"])

    def test_server_answers_brpc_and_reports_its_calls_after_a_drain(self):
        with started(on_mock(EXAMPLE, "--listen=127.0.0.1:0")) as server:
            host, port = server.stdout.readline().split()[-1].split(":")
            with contextlib.closing(socket.create_connection((host, int(port)))) as connection:
                call(connection, b"Put", b"name", b"the value")
                self.assertTrue(call(connection, b"Get", b"name")[1].endswith(b"the value"))
                self.assertIn(b"no such key", call(connection, b"Get", b"other")[0])
                call(connection, b'"\n', b"name")
                server.send_signal(signal.SIGTERM)
                page = server.communicate(timeout=PATIENCE)[0]
                self.assertEqual((server.returncode, connection.recv(1)), (0, b""))
        samples = dict(re.findall(r"^cqpoll_rpc_(\S+) (\S+)$", page, re.M))
        method = 'method="example.KeyValue.Get"'
        self.assertEqual(samples[f"calls_total{{{method}}}"], "2")
        self.assertEqual(samples[f'errors_total{{cause="failed",{method}}}'], "1")
        self.assertEqual(samples[f'latency_seconds_bucket{{{method},le="+Inf"}}'], "2")
        self.assertEqual(samples['errors_total{cause="no_such_method",method="unknown"}'], "1")
        bounds = [float(bound) for bound in re.findall(rf'{method},le="([^+]+?)"', page)]
        self.assertEqual(bounds, [2 ** power / 1e6 for power in range(25)])
