// Prints a transport's statistics, and then the page that Prometheus would scrape.
#include <prometheus/text_serializer.h>

#include <iostream>

#include "cqpoll/prometheus.h"

int main() try {
  cqpoll::Runtime runtime;
  cqpoll::Transport transport(runtime);
  const auto server = transport.listen("127.0.0.1:0", [](cqpoll::Connection&, const cqpoll::Message&) {});
  const auto first = transport.connect(server.address(), {});
  const auto second = transport.connect(server.address(), {});

  for (const cqpoll::ConnectionStats& each : transport.stats().connections)
    std::cerr << each.peer_address << " on " << each.backend << ": " << each.traffic.bytes_sent << " bytes sent\n";

  // For prometheus::Exposer::RegisterCollectable().
  const auto collector =
      std::make_shared<cqpoll::PrometheusCollector>(transport, cqpoll::PrometheusCollector::Detail::each_connection);
  std::cout << prometheus::TextSerializer().Serialize(collector->Collect());
} catch (const cqpoll::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
