#pragma once

#include "transport/backends/shm/rendezvous.h"
#include "transport/backends/shm/ring_writer.h"
#include "transport/backends/shm/shm_poller.h"

namespace cqpoll::detail {

// Two rings in memory that only this link and its peer have. A packet that has been posted outlives its sender, so it
// counts as sent at once. The link does not notice the peer's death: the socket of the hellos tells of that.
class ShmLink final : public Link, ShmPoller::Member {
 public:
  enum class Side : std::uint8_t { server, client };

  // Throws Error.
  ShmLink(std::shared_ptr<ShmPoller> poller, Side side);

  std::string local_address() const override { return bytes_of(address_); }
  void connect(const LinkPeer& peer) override;
  LinkLimits limits() const override;
  std::shared_ptr<LinkPoller> poller() const override { return poller_; }
  std::shared_ptr<InPlaceBlocks> in_place_blocks() const override { return in_place_; }

  void attach(void* context) override;
  void detach() noexcept override;
  std::uint32_t add_receives(std::uint32_t packets) noexcept override;
  std::span<std::byte> send_buffer(std::size_t wanted) noexcept override { return writer_.space_for(wanted); }
  bool post(std::span<const Packet> packets) noexcept override;
  bool post_inline(const InlinePacket& packet) noexcept override;
  void on_ping_answered() noexcept override;
  void begin_drain() noexcept override;
  bool may_be_destroyed() const noexcept override { return true; }
  Error failure() const override;

 private:
  enum class State : std::uint8_t { running, failed, draining, drained };

  std::size_t report(std::span<LinkEvent> events) noexcept override;
  bool park() noexcept override;
  void unpark() noexcept override;

  void connect_as_server(const ShmAddress& client);
  void connect_as_client();
  void map(const UninheritedFd& file, std::size_t in_place_blocks);
  void finish_post(std::uint32_t number, bool signal) noexcept;
  std::size_t report_packets(std::span<LinkEvent> events) noexcept;
  [[gnu::noinline]] std::size_t report_the_rest(std::span<LinkEvent> events) noexcept;
  void schedule_report() noexcept;

  RingReader reader_;
  void* context_ = nullptr;
  bool has_more_than_packets_ = false;  // to report, so that report() has to look further than the ring
  bool is_parked_ = false;
  bool has_read_garbage_ = false;
  bool has_read_since_return_ = false;  // since the in-place blocks were last returned
  State state_ = State::running;
  std::optional<std::uint32_t> signalled_;  // the last request that wants a `sent` event and has not had it
  std::uint32_t window_ = kFirstWindow;
  std::size_t left_to_drain_ = PacketRing::kSlots;  // so that a peer that goes on writing cannot prolong the drain
  std::atomic<std::uint32_t>* own_parked_flag_ = nullptr;
  const std::atomic<std::uint32_t>* peer_parked_flag_ = nullptr;
  RingWriter writer_;

  const std::shared_ptr<ShmPoller> poller_;
  const Side side_;
  ShmAddress address_;
  std::unique_ptr<RendezvousListener> listener_;  // on a client, until it is connected
  std::shared_ptr<const SharedMemory> memory_;
  std::shared_ptr<InPlaceBlocks> in_place_;
  std::shared_ptr<Doorbell> doorbell_;
  std::uint32_t doorbell_bit_ = 0;
};

}  // namespace cqpoll::detail
