#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "cqpoll/connection.h"
#include "runtime/counter.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "transport/backend_api/link.h"
#include "transport/connection/rma.h"
#include "transport/connection/rx_queue.h"
#include "transport/connection/send_gate.h"
#include "transport/lane/lane.h"
#include "transport/lane/shard.h"

namespace cqpoll::detail {

class Acceptor;
class ControlChannel;
class TransportCore;

// A connected link, and what the handshake learnt.
struct Path {
  std::shared_ptr<Link> link;
  std::shared_ptr<Device> device;  // null for TCP
  Hello peer;
  bool may_fall_back = false;
  std::string fallback_reason;
};

// One side of a connection. Its poller owns its state; other threads reach it through that poller's tasks.
// Whatever ends it, it first flushes its link, and so takes in every message that had arrived. Then it is closed, and
// once the link has given back all its buffers it is gone from the poller.
class Endpoint final : public Resource, public std::enable_shared_from_this<Endpoint> {
 public:
  // In one peer timeout.
  static constexpr int kTicks = 8;

  // `acceptor` is null on the side that connects.
  Endpoint(std::shared_ptr<TransportCore> core, Shard& shard, std::string peer_address, Handlers handlers,
           std::shared_ptr<Acceptor> acceptor);
  ~Endpoint();

  // Any thread: what Connection does.
  Connection new_handle();
  void add_handle() { handles_.fetch_add(1); }
  void drop_handle();
  // As if every handle, and the listener, had gone.
  void release(const ReleaseToken& hold) override;
  std::error_code send(Message&& message);
  std::error_code operate(Operation operation);
  void cancel_waiting(std::function<void(std::size_t)> done);
  void set_paused(bool paused);
  void close();
  void abort();
  bool is_open() const { return admission_.is_open() && poller_.state() != RunState::stopped; }
  ConnectionInfo info() const { return opened_.load() ? info_ : ConnectionInfo(); }
  ConnectionStats stats() const;
  const std::string& peer_address() const { return peer_address_; }
  const PollerHandle& poller() const { return poller_; }

  // Runs `action(*this)` on the poller. Returns false if that has stopped.
  template <class Action>
  bool post(Action action) {
    return !poller_.post([self = shared_from_this(), action = std::move(action)]() mutable {
      self->shard_.step_busy_mark();
      action(*self);
      self->shard_.step_busy_mark();
    });
  }

  // The rest is for the poller. First, what the control channel reports, in tasks.
  void enlist(std::weak_ptr<ControlChannel> channel);
  // In place of any earlier one, which has never opened.
  void attach(Path path);
  void give_up_path(const std::string& reason);
  void cancel_opening();
  void on_hang_up();
  void on_handshake_deadline(std::chrono::milliseconds waited);
  [[gnu::cold]] void fail(const Error& error);

  // What the shard reports.
  void on_packet(const LinkEvent& packet);
  void on_sent(std::uint32_t packet_number);
  [[gnu::cold]] void on_link_failure();
  void on_flushed();
  void on_drained();
  void flush();
  void tick();
  // The poller is stopping: first this, then as many events as it takes to flush the link, then on_stop().
  void begin_stop();
  bool is_flushing() const { return phase_ == Phase::flushing; }
  void on_stop();
  void close_if_abandoned();

 private:
  class SendTask;
  enum class Phase : std::uint8_t { live, flushing, closed, gone };

  // endpoint_data.cc
  std::error_code refusal_for(std::size_t size);
  void send_alone(Message&& message);
  [[gnu::noinline]] std::error_code send_slowly(Message&& message);
  void take_from_afar(Message&& message);
  Violation take_packet(const LinkEvent& packet);
  [[gnu::noinline]] Violation take_flags(std::uint8_t flags, bool has_frames);
  [[gnu::noinline]] Violation attend_to_window();
  [[gnu::noinline]] Violation take_operation(const Message& message);
  void enqueue(Message&& message);
  void request_flush();
  [[gnu::noinline]] void post_early();
  bool post_packets();
  void apply_pause();
  void after_flush();
  void watch_for_room();
  bool is_abandoned() const;
  template <class Handler, class... Arguments>
  [[gnu::always_inline]] void call(const Handler& handler, Arguments&&... arguments) {
    Connection lent(*this);
    if (handler && !is_abandoned()) handler(lent, std::forward<Arguments>(arguments)...);
  }

  // endpoint_opening.cc
  void open();
  void retire_link();
  Error too_large() const;

  // endpoint.cc
  void begin_close();
  void detach_link();
  bool has_closed_gracefully() const { return receiver_.has_ended() && peer_has_seen_end_; }
  void begin_drain();
  void await_drain(std::chrono::milliseconds patience);
  bool device_may_use_memory() const;
  void end_operations();
  Error outcome() const;
  void finish(const Error& outcome);

  // Set once.
  const ForkGeneration generation_;
  const std::uint64_t id_;
  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  const PollerHandle poller_;
  const std::string peer_address_;
  const std::shared_ptr<Acceptor> acceptor_;
  const std::atomic<bool>* const listener_alive_;  // in the acceptor; null without one

  // Any thread.
  Admission admission_;
  std::atomic<std::int64_t> handles_{0};  // negative after release()
  std::atomic<bool> room_wanted_{false};
  std::atomic<bool> opened_{false};  // packets have passed both ways; `info_` is fixed from then on
  std::atomic<bool> ended_{false};   // and so is `first_error_`
  Counter bytes_sent_;
  Counter bytes_received_;
  Counter credit_waits_;

  // The poller's.
  Phase phase_ = Phase::live;
  bool flush_requested_ = false;
  bool closing_ = false;
  bool watching_for_room_ = false;
  bool discarding_ = false;  // what arrives is no longer delivered
  bool is_paused_ = false;
  bool may_fall_back_ = false;
  bool awaits_pong_ = false;
  bool has_answered_end_ = false;
  bool peer_has_seen_end_ = false;
  bool peer_hung_up_ = false;
  bool is_undertaker_ = false;  // it only drains a link that its connection has given up
  Handlers handlers_;
  Receiver receiver_;
  Sender sender_;
  std::unique_ptr<OneSided> one_sided_;  // made for the first operation
  std::shared_ptr<Link> link_;  // after those two, so that it is destroyed before the memory that it may still use
  Queue* queue_ = nullptr;
  std::weak_ptr<ControlChannel> channel_;
  Error first_error_;
  ConnectionInfo info_;
  std::uint64_t own_device_ = 0;
  std::uint64_t peer_device_ = 0;

  // What tick() saw last, and for how many ticks it has not changed.
  struct Stillness {
    int note(std::uint32_t now) { return ticks = std::exchange(last, now) == now ? ticks + 1 : 0; }
    std::uint32_t last = 0;
    int ticks = 0;
  };
  Stillness silence_;
  Stillness own_silence_;
  Stillness send_progress_;
  Stillness close_progress_;
  std::uint32_t small_talk_ = 0;  // packets with flags and no frames
};

inline bool Endpoint::is_abandoned() const {
  const std::int64_t handles = handles_.load();
  return handles <= 0 && (handles < 0 || listener_alive_ == nullptr || !listener_alive_->load());
}

}  // namespace cqpoll::detail
