import contextlib
import http.client
import re
import socket

from command import BIN, CQPOLL, CommandTest, on_mock, run, started, wait_until


def samples_of(page):
    return [line.rsplit(" ", 1) for line in page.splitlines() if not line.startswith("#")]


def scrape(address):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        return dict(samples_of(connection.getresponse().read().decode()))


class Metrics(CommandTest):
    def test_names_follow_the_rules_and_no_series_stands_twice(self):
        page = self.assert_succeeds(run(on_mock(BIN / "example_metrics")))
        families = re.findall(r"^# HELP (\S+) .+\n# TYPE \1 (\w+)$", page, re.M)
        self.assertEqual(len(families), page.count("# TYPE"))
        self.assertGreater(len(families), 12)
        for name, kind in families:
            self.assertRegex(name, r"^cqpoll(_[a-z]+)+$")
            self.assertEqual(name.endswith("_total"), kind == "counter", name)
        series = [name for name, _ in samples_of(page)]
        self.assertEqual(len(series), len(set(series)))
        self.assertIn('cqpoll_poller_batch_completions_bucket{poller="0",le="+Inf"}', series)

    def test_perf_serves_them_while_it_measures(self):
        with started(on_mock(CQPOLL, "perf", "--seconds=100", "--metrics=127.0.0.1:0")) as perf:
            address = re.search(r"http://(\S+)/metrics", perf.stderr.readline())[1]
            wait_until(lambda: float(scrape(address)["cqpoll_received_bytes_total"]) > 0)
            self.assertEqual(float(scrape(address)['cqpoll_connections{backend="verbs",device="mock0"}']), 1)

    def test_fallback_is_counted_with_its_reason(self):
        command = on_mock(CQPOLL, "perf", "--seconds=100", "--metrics=127.0.0.1:0", options=["--fault=remove"])
        with started(command) as perf:
            address = next(filter(None, (re.search(r"http://(\S+)/metrics", line) for line in perf.stderr)))[1]
            counts = wait_until(lambda: [float(count) for name, count in scrape(address).items()
                                         if re.match(r'cqpoll_fallbacks_total{reason=".*device', name)])
        self.assertEqual(counts, [1])

    def test_address_that_cannot_be_served_is_refused(self):
        self.assert_fails_in_one_line(run(on_mock(CQPOLL, "perf", "--metrics=9100")), "HOST:PORT")
        with socket.create_server(("127.0.0.1", 0)) as taken:
            result = run(on_mock(CQPOLL, "perf", f"--metrics=127.0.0.1:{taken.getsockname()[1]}"))
        self.assert_fails_in_one_line(result, "is the port free")
