#pragma once

#include <mutex>
#include <vector>

#include "transport/backend.h"
#include "transport/verbs/port_choice.h"

namespace cqpoll::detail {

class VerbsQueue;

// What a peer needs in order to connect, as it travels in the hello.
struct VerbsAddress {
  enum Flag : std::uint8_t { ethernet = 1, own_receives = 2 };

  std::uint32_t qpn = 0;
  std::uint32_t psn = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t flags = 0;
  std::array<std::uint8_t, 16> gid{};
  std::uint32_t reads_served = 0;  // at once

  // Throws Error.
  static VerbsAddress parse(std::string_view bytes);
};
static_assert(sizeof(VerbsAddress) == 32);

// One port of a verbs device, with a protection domain in which the pool's regions are registered.
class VerbsDevice final : public Device, public std::enable_shared_from_this<VerbsDevice> {
 public:
  struct PoolKey {
    enum class State : std::uint32_t { unknown, pending, refused, known };
    State state = State::unknown;
    std::uint32_t key = 0;
  };

  VerbsDevice(TransportOptions options, PollerHandle background, ChosenPort port);

  Backend backend() const noexcept override { return Backend::verbs; }
  std::string_view name() const noexcept override { return name_; }
  std::uint64_t id() const noexcept override { return id_; }
  std::string explain() const override;
  std::unique_ptr<DeviceMemory> register_memory(std::span<std::byte> bytes, std::optional<Access> remote) override;

  void check() override;
  bool is_dead() const noexcept override { return is_dead_.load(); }
  int affinity(std::string_view peer_address) const override;
  void prepare(std::size_t index, const PollerHandle& poller) override;
  std::unique_ptr<Link> make_link(std::size_t index) override;
  void retire() noexcept override;
  int event_descriptor() const noexcept override { return context()->async_fd; }
  bool handle_events() noexcept override;

  const ChosenPort& port() const { return port_; }
  // A block from the pool's reserve, registered here and now. Throws Error.
  BlockRef reserve_block(std::size_t bytes);

  // Any thread.
  const TransportOptions& options() const { return options_; }
  ibv_context* context() const { return port_.context.get(); }
  ibv_pd* pd() const { return pd_.get(); }
  // The first call for a region has the background poller register it: for local access only, so no peer has a key to
  // it.
  PoolKey pool_key(std::uint32_t region);

 private:
  struct Region {
    PoolKey key;
    MrHandle mr;
  };

  void register_region(std::uint32_t region, bool leave_headroom);
  Region& region_at(std::uint32_t index);
  void dispatch(const ibv_async_event& event);

  const TransportOptions options_;
  const PollerHandle background_;
  ChosenPort port_;
  const std::string name_;
  const std::uint64_t id_;
  const PdHandle pd_;
  std::atomic<bool> is_dead_{false};
  bool is_out_of_locked_memory_ = false;

  mutable std::mutex mutex_;  // never held across a slow call
  std::string explanation_;
  std::vector<Region> regions_;
  std::vector<std::shared_ptr<VerbsQueue>> queues_;   // by poller
  std::vector<std::weak_ptr<VerbsQueue>> listeners_;  // those too that only links still keep
};

}  // namespace cqpoll::detail
