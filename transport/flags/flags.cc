#include "cqpoll/flags.h"

#include <gflags/gflags.h>

#include <algorithm>
#include <charconv>
#include <sstream>

#include "runtime/cpus.h"
#include "runtime/log.h"
#include "transport/backends/providers.h"
#include "transport/setup/option_ranges.h"

DEFINE_bool(urma_use_polling, false, "Pollers spin and never sleep");
DEFINE_int64(urma_spin_us, 200, "Otherwise: microseconds to spin after the last work before sleeping; 0 is event mode");
DEFINE_int64(urma_poller_num, 1, "Poller threads");
DEFINE_string(urma_poller_cpus, "", "CPUs to pin pollers to, like 2-3,8, or none; by default the least used allowed");
DEFINE_bool(urma_poller_yield, false, "Give up the CPU after each poll that finds no work");
DEFINE_int64(urma_cqe_poll_once, 32, "Completions that one queue may handle before the others have their turn");

DEFINE_string(urma_backend, "auto", "auto, verbs, urma, shm or tcp; or several with commas, the preferred first");
DEFINE_string(urma_device, "",
              "NAME[:PORT[:GID_INDEX]], several with commas, or all; by default the nearest to the peer");
DEFINE_int64(urma_max_rails, 8, "Pairs of the named devices that one connection may use; with 1 it has no failover");
DEFINE_int64(urma_rail_timeout_ms, 500, "How long a rail may be silent while another answers");
DEFINE_bool(urma_allow_emulation, true, "Let the peer's poller carry out reads and writes that no device can");
DEFINE_int64(urma_stream_window, 8, "Packets that a busy stream may have in flight beside another's small messages");
DEFINE_int64(urma_port, 0, "The device's port; 0 is the first active one");
DEFINE_int64(urma_gid_index, -1, "The port's GID; -1 is the one most likely to be routed");
DEFINE_int64(urma_traffic_class, 0, "The whole traffic class byte of RoCE packets: 4 * DSCP, plus the ECN bits");
DEFINE_int64(urma_service_level, -1, "The service level; -1 is 0 on verbs, and any on URMA");
DEFINE_int64(urma_pkey, 0, "The key of an InfiniBand partition, such as 0x8001; 0 is the first in the port's table");
DEFINE_int64(urma_mtu, 0, "The largest RDMA MTU to use, from 256 to 4096; 0 is the smaller of the two ports'");
DEFINE_int64(urma_ack_timeout_us, 0, "How long the device waits before it sends again; 0 follows the peer timeout");
DEFINE_bool(urma_relaxed_ordering, true, "Register the buffer pool with relaxed PCIe ordering");
DEFINE_string(urma_path, "auto", "On URMA: rtp, ctp, or auto for CTP between hosts and RTP on one host");
DEFINE_string(urma_jetty_mode, "auto", "On URMA: rc, rm, or auto for RC over RTP and RM over CTP");
DEFINE_int64(urma_priority, -1, "On URMA: the jetties' priority; -1 is the first that allows the path");
DEFINE_string(urma_shm_directory, "", "On shm: a directory that both sides have, if they are in different containers");
DEFINE_string(urma_shm_users, "", "On shm: the ids of other users with whom memory may be shared, with commas");
DEFINE_int64(urma_shm_in_place_mb, 0, "On shm: MiB of each connection that a trusted peer reads in place");
DEFINE_int64(urma_sq_size, 128, "Work requests in flight on one connection");
DEFINE_int64(urma_rq_size, 128, "Buffers that one peer may fill before it hears back");
DEFINE_int64(urma_buffer_size, 8192, "Bytes in a receive buffer");
DEFINE_int64(urma_max_sge, 0, "Pieces in one work request; 0 is as many as are of use");
DEFINE_bool(urma_recv_zerocopy, true, "Leave received bytes in their receive buffer");
DEFINE_int64(urma_zerocopy_min_size, 512, "Fewer received bytes than this are copied out all the same");
DEFINE_int64(urma_max_message_size, 1 << 30, "Bytes in the largest message");
DEFINE_int64(urma_peer_timeout_ms, 10'000, "How long a silent peer is trusted");
DEFINE_int64(urma_linger_ms, 2000, "How long a stop or exit goes on sending the messages that were taken");
DEFINE_bool(urma_shared_receives, true, "One receive queue for each poller; otherwise one for each connection");
DEFINE_int64(urma_send_queue_bytes, 16 << 20, "What one connection may have queued before sends are refused");
DEFINE_int64(urma_pool_limit_mb, 256, "MiB in the buffer pool; messages beyond it are copied");
DEFINE_int64(urma_stall_ms, 100, "Handlers that keep a poller for this long are counted and logged");

namespace cqpoll {
namespace {

#define CHECKED(flag, ...) detail::in_range("--" #flag, FLAGS_##flag, {__VA_ARGS__})

void read_cpus(PollerGroupOptions& group) try {
  group.pin = FLAGS_urma_poller_cpus != "none";
  if (group.pin && !FLAGS_urma_poller_cpus.empty()) group.cpus = detail::parse_cpu_list(FLAGS_urma_poller_cpus);
} catch (const Error& error) {
  throw Error(error.code(), std::string("--urma_poller_cpus: ") + error.what() + ", or none");
}

// Returns the word's position in `words`.
std::size_t read_word(const char* flag, const std::string& word, const std::vector<std::string>& words,
                      const char* or_else = "") {
  const auto found = std::ranges::find(words, word);
  if (found != words.end()) return static_cast<std::size_t>(found - words.begin());
  throw Error(Errc::invalid_option, std::string(flag) + " must be " +
                                        detail::joined({words.begin(), words.end() - 1}, ", ") + " or " + words.back() +
                                        ", not " + detail::in_quotes(word) + or_else);
}

// The items of a list with commas, without the spaces around them.
std::vector<std::string> items_of(const std::string& text) {
  std::vector<std::string> items;
  std::istringstream list(text + ",");
  for (std::string item; std::getline(list >> std::ws, item, ',');) {
    items.push_back(item.erase(item.find_last_not_of(" \t\r") + 1));
  }
  return items;
}

void read_backends(TransportOptions& options) {
  const detail::Providers providers = detail::all_providers();
  std::vector<std::string> names{"auto"};
  for (const detail::Provider* provider : providers) names.emplace_back(provider->name());
  const bool is_list = FLAGS_urma_backend.find(',') != std::string::npos;
  for (const std::string& name : items_of(FLAGS_urma_backend)) {
    const std::size_t place = read_word("--urma_backend", name, names, "; a list has commas between its names");
    if (place == 0 && is_list)
      throw Error(Errc::invalid_option, "--urma_backend: a list cannot hold auto; name each back end");
    if (place != 0) (is_list ? options.backends.emplace_back() : options.backend) = providers[place - 1]->backend();
  }
}

FabricSettings read_fabric_settings() {
  FabricSettings fabric{static_cast<unsigned>(CHECKED(urma_traffic_class, detail::kTrafficClasses))};
  if (FLAGS_urma_service_level != -1) fabric.service_level = CHECKED(urma_service_level, detail::kServiceLevels);
  if (FLAGS_urma_pkey != 0) fabric.pkey = detail::checked_pkey("--urma_pkey", FLAGS_urma_pkey);
  if (FLAGS_urma_mtu != 0) fabric.mtu = detail::checked_mtu("--urma_mtu", FLAGS_urma_mtu);
  if (FLAGS_urma_ack_timeout_us != 0) fabric.ack_timeout.emplace(CHECKED(urma_ack_timeout_us, detail::kAckTimeoutsUs));
  fabric.relaxed_ordering = FLAGS_urma_relaxed_ordering;
  return fabric;
}

UrmaSettings read_urma_settings() {
  UrmaSettings urma{
      static_cast<UrmaSettings::Path>(read_word("--urma_path", FLAGS_urma_path, {"auto", "rtp", "ctp"})),
      static_cast<UrmaSettings::Mode>(read_word("--urma_jetty_mode", FLAGS_urma_jetty_mode, {"auto", "rc", "rm"}))};
  if (FLAGS_urma_priority != -1) urma.priority = CHECKED(urma_priority, detail::kPriorities);
  return urma;
}

ShmSettings read_shm_settings() {
  ShmSettings shm{.directory = FLAGS_urma_shm_directory,
                  .in_place_bytes = CHECKED(urma_shm_in_place_mb, 0, detail::kInPlaceSizes.most >> 20) << 20};
  if (FLAGS_urma_shm_users.empty()) return shm;
  for (const std::string& item : items_of(FLAGS_urma_shm_users)) {
    const char* end = item.data() + item.size();
    const std::from_chars_result read = std::from_chars(item.data(), end, shm.users.emplace_back());
    if (read.ec == std::errc() && read.ptr == end) continue;
    throw Error(Errc::invalid_option, "--urma_shm_users must list numeric user ids, as `id -u NAME` prints them, not " +
                                          detail::in_quotes(item));
  }
  return shm;
}

}  // namespace

RuntimeOptions options_from_flags() {
  PollerGroupOptions group;
  group.pollers = CHECKED(urma_poller_num, 1, PollerGroupOptions::kMaxPollers);
  group.poller.use_polling = FLAGS_urma_use_polling;
  group.poller.batch = CHECKED(urma_cqe_poll_once, 1, 4096);
  group.spin_for = std::chrono::microseconds(CHECKED(urma_spin_us, 0, detail::kTimeoutsMs.most * 1000));
  group.yield = FLAGS_urma_poller_yield;
  read_cpus(group);
  // Only with several NUMA nodes is it worth opening the device to ask.
  if (group.pin && group.cpus.empty() && detail::numa_node_count() > 1) {
    group.preferred_cpus = cpus_near_device(transport_options_from_flags());
  }
  return {{group}};
}

TransportOptions transport_options_from_flags() {
  TransportOptions options;
  read_backends(options);
  options.fabric = read_fabric_settings();
  options.urma = read_urma_settings();
  options.shm = read_shm_settings();
  options.device = FLAGS_urma_device;
  if (FLAGS_urma_port != 0) options.port = CHECKED(urma_port, 0, 255);
  if (FLAGS_urma_gid_index != -1) options.gid_index = CHECKED(urma_gid_index, -1, 255);
  options.max_rails = CHECKED(urma_max_rails, detail::kRailCounts);
  options.rail_timeout = std::chrono::milliseconds(CHECKED(urma_rail_timeout_ms, detail::kTimeoutsMs));
  options.allow_emulation = FLAGS_urma_allow_emulation;
  options.stream_window = CHECKED(urma_stream_window, detail::kStreamWindows);
  options.sq_size = CHECKED(urma_sq_size, detail::kQueueSizes);
  options.rq_size = CHECKED(urma_rq_size, detail::kQueueSizes);
  options.buffer_size = CHECKED(urma_buffer_size, detail::kBufferSizes);
  options.max_sge = CHECKED(urma_max_sge, 0, 1024);
  options.recv_zerocopy = FLAGS_urma_recv_zerocopy;
  options.zerocopy_min_size = CHECKED(urma_zerocopy_min_size, 0, 1 << 30);
  options.max_message_size = CHECKED(urma_max_message_size, detail::kMessageSizes);
  options.shared_receives = FLAGS_urma_shared_receives;
  options.send_queue_bytes = CHECKED(urma_send_queue_bytes, detail::kSendQueueSizes);
  options.stall_after = std::chrono::milliseconds(CHECKED(urma_stall_ms, detail::kTimeoutsMs));
  const std::size_t pool_limit = CHECKED(urma_pool_limit_mb, 2, 1 << 20) << 20;
  if (!gflags::GetCommandLineFlagInfoOrDie("urma_pool_limit_mb").is_default) set_pool_limit(pool_limit);
  options.peer_timeout = std::chrono::milliseconds(CHECKED(urma_peer_timeout_ms, detail::kTimeoutsMs));
  options.linger = std::chrono::milliseconds(CHECKED(urma_linger_ms, detail::kLingerTimesMs));
  return options;
}

}  // namespace cqpoll
