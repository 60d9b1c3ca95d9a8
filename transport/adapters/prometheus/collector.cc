#include <algorithm>
#include <limits>
#include <span>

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

// Each bucket's bound is twice the previous one's, and the last bucket has none.
void fill_buckets(ClientMetric::Histogram& histogram, std::span<const std::uint64_t> counts, double units_in_one) {
  for (std::size_t index = 0; index < counts.size(); ++index) {
    const double bound =
        index + 1 < counts.size() ? (1 << index) / units_in_one : std::numeric_limits<double>::infinity();
    histogram.sample_count += counts[index];  // Prometheus's buckets are cumulative
    histogram.bucket.push_back({histogram.sample_count, bound});
  }
}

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
  fill_buckets(batches, poller.batches, 1);
}

void add_traffic(Page& page, const std::string& prefix, const Traffic& traffic, const Labels& labels) {
  page.add(prefix + "sent_bytes_total", "Bytes of messages sent.", traffic.bytes_sent, labels);
  page.add(prefix + "received_bytes_total", "Bytes of messages received.", traffic.bytes_received, labels);
  page.add(prefix + "credit_waits_total", "Times that messages were held back until the peer had room.",
           traffic.credit_waits, labels);
  page.add(prefix + "read_bytes_total", "Bytes that this side's one-sided reads have fetched.", traffic.bytes_read,
           labels);
  page.add(prefix + "written_bytes_total", "Bytes that this side's one-sided writes have placed.",
           traffic.bytes_written, labels);
  page.add(prefix + "emulated_operations_total", "One-sided operations that the peer's poller had to carry out.",
           traffic.emulated_operations, labels);
  page.add(prefix + "refused_sends_total", "Sends and operations that found the send queue full.",
           traffic.refused_sends, labels);
  page.add(prefix + "rail_failures_total", "Times that a rail has failed or fallen silent.", traffic.rail_failures,
           labels);
  page.add(prefix + "message_failovers_total", "Times that messages have moved to another lane.",
           traffic.message_failovers, labels);
}

// The open connections of one device.
struct Totals {
  std::size_t connections = 0;
  std::size_t queued_bytes = 0;
  std::chrono::nanoseconds sum_of_round_trips{};
  std::chrono::nanoseconds longest_round_trip{};
};

void add_totals(Page& page, const Totals& totals, const Labels& labels) {
  page.add("connections", "Open connections.", totals.connections, labels);
  page.add("queued_bytes", "What counts against the connections' send queues.", totals.queued_bytes, labels);
  if (totals.connections == 0) return;
  page.add("round_trip_mean_seconds", "The mean over the connections of their latest ping's round trip.",
           seconds(totals.sum_of_round_trips) / static_cast<double>(totals.connections), labels);
  page.add("round_trip_max_seconds", "The longest of the connections' latest round trips.",
           seconds(totals.longest_round_trip), labels);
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
  for (const auto& [cause, count] : stats.refusals) {
    page.add("refusals_total", "Clients that the listeners have turned away.", count, {{"cause", cause}});
  }
  for (const PortStats& port : stats.ports) {
    for (const auto& [name, count] : port.counters) {
      page.add("port_errors_total", "The port's error and congestion counters, which count for the whole host.", count,
               {{"counter", name}, {"device", port.device}, {"port", std::to_string(port.port)}});
    }
  }
  page.add("pool_limit_bytes", "The limit of the process's buffer pool.", stats.pool.limit);
  page.add("pool_mapped_bytes", "Memory that the pool has taken.", stats.pool.mapped);
  page.add("pool_used_bytes", "Pool memory in use.", stats.pool.in_use);
  page.add("pool_overflow_bytes", "Messages in unregistered memory, for want of room in the pool.",
           stats.pool.overflow);

  // The transport's first choice of device is always listed, so that the series exists even with no connection.
  std::map<Labels, Totals> open{
      {{{"backend", std::string(transport_.backend())}, {"device", std::string(transport_.device())}}, {}}};
  for (const ConnectionStats& each : stats.connections) {
    Totals& totals = open[{{"backend", each.backend}, {"device", each.device}}];
    ++totals.connections;
    totals.queued_bytes += each.queued_bytes;
    totals.sum_of_round_trips += each.round_trip;
    totals.longest_round_trip = std::max(totals.longest_round_trip, each.round_trip);
    if (detail_ != Detail::each_connection) continue;
    const Labels labels{{"backend", each.backend}, {"id", std::to_string(each.id)}, {"peer", each.peer_address}};
    add_traffic(page, "connection_", each.traffic, labels);
    page.add("connection_queued_bytes", "What counts against the send queue.", each.queued_bytes, labels);
    page.add("connection_round_trip_seconds", "The latest ping's round trip.", seconds(each.round_trip), labels);
  }
  for (const auto& [labels, totals] : open) add_totals(page, totals, labels);
  return page.take();
}

std::vector<prometheus::MetricFamily> MethodCollector::Collect() const {
  Page page;
  for (const MethodStats& each : read_()) {
    const ClientMetric::Label method{"method", each.method};
    page.add("rpc_calls_total", "Calls that the server has answered, errors included.", each.calls, {method});
    for (const auto& [cause, count] : each.errors) {
      page.add("rpc_errors_total", "Calls that have failed or been refused.", count, {{"cause", cause}, method});
    }
    auto& latencies = page.sample("rpc_latency_seconds", "From a request's arrival to its handler's reply.",
                                  MetricType::Histogram, {method})
                          .histogram;
    latencies.sample_sum = seconds(each.total_latency);
    fill_buckets(latencies, each.latencies, 1e6);
  }
  return page.take();
}

}  // namespace cqpoll
