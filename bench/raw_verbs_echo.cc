// The floor for `cqpoll perf`: the same echo between two pinned processes, written straight on verbs and tuned.
// It sends inline, signals one send in 32, posts the reply before it reposts receives, reposts those in batches, and
// has no framing, flow control, dispatch or copy. Like cqpoll perf, it reads the clock once for each round trip.
//
//   raw_verbs_echo [SECONDS]     prints one JSON object
#include <infiniband/verbs.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>

#include "runtime/cpus.h"
#include "tools/cqpoll/perf/latencies.h"
#include "transport/backends/rdma/verbs/port_choice.h"

namespace {

using namespace cqpoll::detail;
using Clock = std::chrono::steady_clock;

constexpr std::uint32_t kSize = 64;
constexpr std::uint32_t kDepth = 128;
constexpr std::uint32_t kRepostBatch = 16;
constexpr std::uint32_t kSignalEvery = 32;

void check(int error, const char* call) {
  if (error != 0) throw verbs_failure(call, error);
}

class Side {
 public:
  explicit Side(int socket) {
    ibv_qp_init_attr wanted{
        .send_cq = cq_.get(), .recv_cq = cq_.get(), .cap = {kDepth, kDepth, 1, 1, kSize}, .qp_type = IBV_QPT_RC};
    qp_.reset(made_by("ibv_create_qp", ibv_create_qp(pd_.get(), &wanted)));
    modify({.qp_state = IBV_QPS_INIT, .port_num = port_.number}, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    for (std::uint32_t slot = 0; slot < kDepth; ++slot) {
      sges_[slot] = {reinterpret_cast<std::uintptr_t>(buffers_[slot].data()), kSize, mr_->lkey};
      receives_[slot] = {slot, (slot + 1) % kRepostBatch != 0 ? &receives_[slot + 1] : nullptr, &sges_[slot], 1};
    }
    for (std::uint32_t first = 0; first < kDepth; first += kRepostBatch) repost(first);
    connect(exchange(socket,
                     Address{std::bit_cast<ibv_gid>(port_.gids.front().address), qp_->qp_num, port_.attributes.lid}));
    exchange(socket, char{});
  }

  const char* device() const { return ibv_get_device_name(port_.context->device); }

  void send(const void* bytes, std::uint32_t length) {
    send_sge_ = {reinterpret_cast<std::uintptr_t>(bytes), length, 0};
    send_.send_flags = IBV_SEND_INLINE | (++sent_ % kSignalEvery == 0 || length == 0 ? IBV_SEND_SIGNALED : 0);
    ibv_send_wr* refused = nullptr;
    check(ibv_post_send(qp_.get(), &send_, &refused), "ibv_post_send");
    if (received_ % kRepostBatch == 0 && received_ != 0) repost((received_ - kRepostBatch) % kDepth);
  }

  std::span<const std::byte> receive() {
    for (ibv_wc completion{};;) {
      if (ibv_poll_cq(cq_.get(), 1, &completion) == 0) continue;
      if (completion.status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(completion.status));
      if (completion.opcode == IBV_WC_RECV) return {buffers_[received_++ % kDepth].data(), completion.byte_len};
    }
  }

 private:
  struct Address {
    ibv_gid gid;
    std::uint32_t qpn;
    std::uint32_t lid;
  };

  template <class T>
  static T exchange(int socket, T value) {
    if (::write(socket, &value, sizeof(value)) < 0 || ::read(socket, &value, sizeof(value)) != sizeof(value)) {
      throw std::runtime_error("the other side has ended");
    }
    return value;
  }

  void modify(ibv_qp_attr attributes, int mask) {
    check(ibv_modify_qp(qp_.get(), &attributes, mask | IBV_QP_STATE), "ibv_modify_qp");
  }

  void connect(const Address& peer) {
    const ibv_ah_attr path{
        .grh = {.dgid = peer.gid, .sgid_index = static_cast<std::uint8_t>(port_.gids.front().index), .hop_limit = 1},
        .dlid = static_cast<std::uint16_t>(peer.lid),
        .is_global = 1,
        .port_num = port_.number};
    modify({.qp_state = IBV_QPS_RTR,
            .path_mtu = port_.attributes.active_mtu,
            .dest_qp_num = peer.qpn,
            .ah_attr = path,
            .min_rnr_timer = 1},
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
               IBV_QP_MIN_RNR_TIMER);
    modify({.qp_state = IBV_QPS_RTS, .timeout = 14, .retry_cnt = 7},
           IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  void repost(std::uint32_t first) {
    ibv_recv_wr* refused = nullptr;
    check(ibv_post_recv(qp_.get(), &receives_[first], &refused), "ibv_post_recv");
  }

  alignas(64) std::array<std::array<std::byte, kSize>, kDepth> buffers_{};
  ChosenPort port_ = choose_port({verbs_device_names()[0]}, {});
  PdHandle pd_{made_by("ibv_alloc_pd", ibv_alloc_pd(port_.context.get()))};
  MrHandle mr_{made_by("ibv_reg_mr", ibv_reg_mr(pd_.get(), &buffers_, sizeof(buffers_), IBV_ACCESS_LOCAL_WRITE))};
  CqHandle cq_{made_by("ibv_create_cq", ibv_create_cq(port_.context.get(), 2 * kDepth, nullptr, nullptr, 0))};
  QpHandle qp_;
  std::array<ibv_sge, kDepth> sges_{};
  std::array<ibv_recv_wr, kDepth> receives_{};
  ibv_sge send_sge_{};
  ibv_send_wr send_{.sg_list = &send_sge_, .num_sge = 1, .opcode = IBV_WR_SEND};
  std::uint32_t sent_ = 0;
  std::uint32_t received_ = 0;
};

// An empty message ends it.
void serve(Side& side) {
  for (auto request = side.receive(); !request.empty(); request = side.receive()) side.send(request.data(), kSize);
}

void measure(Side& side, std::chrono::duration<double> duration) {
  const std::array<std::byte, kSize> request{};
  cqpoll::tool::Latencies round_trips;
  std::uint64_t messages = 0;
  const Clock::time_point start = Clock::now();
  const auto end = start + std::chrono::duration_cast<Clock::duration>(duration);
  Clock::time_point now = start;
  for (side.send(request.data(), kSize); now < end; ++messages) {
    side.receive();
    const Clock::time_point sent_at = std::exchange(now, Clock::now());
    side.send(request.data(), now < end ? kSize : 0);
    round_trips.add(now - sent_at);
  }
  std::printf(R"({"device":"%s","size":%u,"rtt_p50_us":%.3f,"rtt_p99_us":%.3f,"messages_per_s":%.0f})"
              "\n",
              side.device(), kSize, round_trips.quantile_us(0.5), round_trips.quantile_us(0.99),
              static_cast<double>(messages) / std::chrono::duration<double>(now - start).count());
}

}  // namespace

int main(int argc, char** argv) try {
  const double seconds = argc > 1 ? std::atof(argv[1]) : 2;
  if (argc > 2 || !(seconds > 0 && seconds < 1e6)) throw std::runtime_error("usage: raw_verbs_echo [SECONDS]");
  const std::vector<int> cpus = allowed_cpus();
  std::array<int, 2> sockets{};
  if (::socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) != 0) throw system_failure("socketpair");
  const pid_t server = ::fork();
  if (server < 0) throw system_failure("fork");
  const bool is_server = server == 0;
  ::close(sockets[is_server ? 0 : 1]);
  if (is_server) ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  pin_this_thread({cpus[is_server ? 0 : 1 % cpus.size()]});

  const auto side = std::make_unique<Side>(sockets[is_server ? 1 : 0]);
  is_server ? serve(*side) : measure(*side, std::chrono::duration<double>(seconds));
  int status = 0;
  return is_server || (::waitpid(server, &status, 0) == server && status == 0) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "raw_verbs_echo: %s\n", error.what());
  return 1;
}
