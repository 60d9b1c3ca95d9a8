#pragma once

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <functional>
#include <vector>

#include "cqpoll/method_stats.h"
#include "cqpoll/transport.h"

namespace cqpoll {

// Reads Transport::stats() at each scrape and reports the figures as metrics. The collector keeps the transport alive.
// Any thread may call.
class PrometheusCollector final : public prometheus::Collectable {
 public:
  // A series for each open connection is too many series for most servers, so the default is totals only.
  enum class Detail { totals, each_connection };

  explicit PrometheusCollector(const Transport& transport, Detail detail = Detail::totals)
      : transport_(transport), detail_(detail) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  const Transport transport_;
  const Detail detail_;
};

// Reports an RPC server's calls, errors and latencies by method. It calls `read` at each scrape, on the scraping
// thread; give it a function that returns rpc::Server::stats().
class MethodCollector final : public prometheus::Collectable {
 public:
  explicit MethodCollector(std::function<std::vector<MethodStats>()> read) : read_(std::move(read)) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  const std::function<std::vector<MethodStats>()> read_;
};

}  // namespace cqpoll
