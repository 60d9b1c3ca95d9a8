// In place of metrics.cc, where prometheus-cpp is missing.
#include "tools/cqpoll/perf/metrics.h"

std::shared_ptr<void> cqpoll::tool::serve_metrics(const std::string& address, const Transport& /*transport*/) {
  if (address.empty()) return nullptr;
  throw Error(Errc::invalid_option, "--metrics needs prometheus-cpp; install prometheus-cpp-dev and build again");
}
