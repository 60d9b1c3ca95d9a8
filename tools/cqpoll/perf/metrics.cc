#include "tools/cqpoll/perf/metrics.h"

#include <prometheus/exposer.h>

#include <iostream>

#include "cqpoll/prometheus.h"
#include "runtime/log.h"

namespace cqpoll::tool {
namespace {

struct Service {
  Service(const std::string& address, const Transport& transport)
      : collector(std::make_shared<PrometheusCollector>(transport)), exposer(address, 1) {
    exposer.RegisterCollectable(collector);
  }

  std::shared_ptr<PrometheusCollector> collector;
  prometheus::Exposer exposer;
};

}  // namespace

std::shared_ptr<void> serve_metrics(const std::string& address, const Transport& transport) {
  if (address.empty()) return nullptr;
  // The web server would take a bare port to mean every interface.
  const std::size_t colon = address.rfind(':');
  if (colon == 0 || colon == std::string::npos || address.find(',') != std::string::npos)
    throw Error(Errc::invalid_option,
                "--metrics must be HOST:PORT, such as 127.0.0.1:9100, not " + detail::in_quotes(address));
  try {
    const auto service = std::make_shared<Service>(address, transport);
    std::cerr << "metrics on http://" + address.substr(0, colon + 1) +
                     std::to_string(service->exposer.GetListeningPorts().at(0)) + "/metrics\n";
    return service;
  } catch (const std::exception&) {
    throw Error(
        std::make_error_code(std::errc::address_not_available),
        "cannot serve metrics on " + detail::in_quotes(address) + "; is the port free, and the host this machine?");
  }
}

}  // namespace cqpoll::tool
