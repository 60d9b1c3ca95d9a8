#pragma once

#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <vector>

#include "cqpoll/transport.h"

namespace cqpoll {

// Transport::stats() as metrics, read at each scrape. It keeps the transport alive. Safe on any thread.
class PrometheusCollector final : public prometheus::Collectable {
 public:
  // One series for each open connection is too many for most servers, so it has to be asked for.
  enum class Detail { totals, each_connection };

  explicit PrometheusCollector(const Transport& transport, Detail detail = Detail::totals)
      : transport_(transport), detail_(detail) {}

  std::vector<prometheus::MetricFamily> Collect() const override;

 private:
  const Transport transport_;
  const Detail detail_;
};

}  // namespace cqpoll
