#include <algorithm>
#include <limits>

#include "cqpoll/prometheus.h"

namespace cqpoll {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

double seconds(std::chrono::nanoseconds time) { return std::chrono::duration<double>(time).count(); }

// The metrics of one scrape, grouped into families by name.
class Page {
 public:
  ClientMetric& sample(const std::string& name, const char* help, MetricType type, Labels labels) {
    auto family = std::ranges::find(families_, "cqpoll_" + name, &prometheus::MetricFamily::name);
    if (family == families_.end()) family = families_.insert(family, {"cqpoll_" + name, help, type, {}});
    ClientMetric& metric = family->metric.emplace_back();
    metric.label = std::move(labels);
    return metric;
  }

  // Adds a counter if `name` ends in _total, and otherwise a gauge.
  template <class Number>
  void add(const std::string& name, const char* help, Number value, Labels labels = {}) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    ClientMetric& metric = sample(name, help, type, std::move(labels));
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> take() { return std::move(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void add_poller(Page& page, const PollerStats& poller, const ClientMetric::Label& which) {
  for (const auto& [state, time] :
       {std::pair{"busy", poller.busy}, {"spinning", poller.spinning}, {"asleep", poller.asleep}}) {
    page.add("poller_seconds_total", "Time that the poller has spent in each state.", seconds(time),
             {which, {"state", state}});
  }
  page.add("poller_sleeps_total", "Times that the poller has gone to sleep.", poller.sleeps, {which});
  page.add("poller_stalls_total", "Times that handlers have kept the poller for too long.", poller.stalls, {which});

  auto& batches =
      page.sample("poller_batch_completions", "Completions handled in one turn.", MetricType::Histogram, {which})
          .histogram;
  batches.sample_sum = static_cast<double>(poller.completions);
  for (std::size_t index = 0; index < poller.batches.size(); ++index) {
    const double bound = index + 1 < poller.batches.size() ? 1 << index : std::numeric_limits<double>::infinity();
    batches.sample_count += poller.batches[index];  // Prometheus's buckets are cumulative
    batches.bucket.push_back({batches.sample_count, bound});
  }
}

void add_traffic(Page& page, const std::string& prefix, const Traffic& traffic, const Labels& labels) {
  page.add(prefix + "sent_bytes_total", "Bytes of messages sent.", traffic.bytes_sent, labels);
  page.add(prefix + "received_bytes_total", "Bytes of messages received.", traffic.bytes_received, labels);
  page.add(prefix + "credit_waits_total", "Times that messages were held back until the peer had room.",
           traffic.credit_waits, labels);
}

}  // namespace

std::vector<prometheus::MetricFamily> PrometheusCollector::Collect() const {
  const TransportStats stats = transport_.stats();
  Page page;
  for (std::size_t index = 0; index < stats.pollers.size(); ++index) {
    add_poller(page, stats.pollers[index], {"poller", std::to_string(index)});
  }
  add_traffic(page, "", stats.traffic, {});
  for (const auto& [reason, count] : stats.fallbacks) {
    page.add("fallbacks_total", "Connections that have fallen back to TCP.", count, {{"reason", reason}});
  }
  for (const auto& [cause, count] : stats.failures) {
    page.add("connection_failures_total", "Connections that have ended in an error.", count, {{"cause", cause}});
  }
  page.add("pool_limit_bytes", "The limit of the process's buffer pool.", stats.pool.limit);
  page.add("pool_mapped_bytes", "Memory that the pool has taken.", stats.pool.mapped);
  page.add("pool_used_bytes", "Pool memory in use.", stats.pool.in_use);
  page.add("pool_overflow_bytes", "Messages in unregistered memory, for want of room in the pool.",
           stats.pool.overflow);

  // The transport's first choice of device is always listed, so that the series exists even with no connection.
  std::map<Labels, std::size_t> open{
      {{{"backend", std::string(transport_.backend())}, {"device", std::string(transport_.device())}}, 0}};
  for (const ConnectionStats& each : stats.connections) {
    ++open[{{"backend", each.backend}, {"device", each.device}}];
    if (detail_ != Detail::each_connection) continue;
    add_traffic(page, "connection_", each.traffic,
                {{"backend", each.backend}, {"id", std::to_string(each.id)}, {"peer", each.peer_address}});
  }
  for (const auto& [labels, count] : open) page.add("connections", "Open connections.", count, labels);
  return page.take();
}

}  // namespace cqpoll
