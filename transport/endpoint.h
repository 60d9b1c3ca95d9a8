#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "cqpoll/connection.h"
#include "runtime/process.h"
#include "runtime/resource.h"
#include "transport/admission.h"
#include "transport/backend.h"
#include "transport/receiver.h"
#include "transport/sender.h"

namespace cqpoll::detail {

class Acceptor;
class ControlChannel;
class Shard;
class TransportCore;

// One side of a connection. Its poller owns its state; other threads reach it through that poller's tasks.
// Whatever ends it, it first flushes its link, and so takes in every message that had arrived. Then it is closed, and
// once the link has given back all its buffers it is gone from the poller.
class Endpoint final : public Resource, public std::enable_shared_from_this<Endpoint> {
 public:
  // `acceptor` is null on the side that connects.
  Endpoint(std::shared_ptr<TransportCore> core, Shard& shard, std::string peer_address, Handlers handlers,
           std::shared_ptr<Acceptor> acceptor);
  ~Endpoint();

  // Any thread: what Connection does.
  Connection new_handle();
  void add_handle() { handles_.fetch_add(1); }
  void drop_handle();
  // As if every handle, and the listener, had gone.
  void release(const Hold& hold) override;
  std::error_code send(Message&& message);
  void close();
  void abort();
  bool is_open() const { return admission_.is_open() && poller_.state() != RunState::stopped; }
  const std::string& peer_address() const { return peer_address_; }
  const PollerHandle& poller() const { return poller_; }

  // Runs `action(*this)` on the poller. Returns false if that has stopped.
  template <class Action>
  bool post(Action action) {
    return !poller_.post([self = shared_from_this(), action = std::move(action)]() mutable { action(*self); });
  }

  // The rest is for the poller. First, what the control channel reports.
  void enlist(std::weak_ptr<ControlChannel> channel);
  void attach(std::shared_ptr<Link> link, const Hello& peer);
  void on_hang_up(bool said_goodbye);
  void on_handshake_deadline();
  void fail(const Error& error);

  // What the shard reports.
  void on_packet(Block& buffer, std::size_t length);
  void on_sent(std::uint32_t packet_number);
  void on_link_failure();
  void on_flushed();
  void on_drained();
  void flush(Workbench& bench);
  // The poller is stopping: first this, then as many events as it takes to flush the link, then on_stop().
  void begin_stop();
  bool is_flushing() const { return phase_ == Phase::flushing; }
  void on_stop();
  void close_if_abandoned();

 private:
  class SendTask;
  enum class Phase : std::uint8_t { live, flushing, closed, gone };

  std::error_code send_slowly(Message&& message);
  Receiver::Violation take_packet(Block& buffer, std::size_t length);
  void enqueue(Message&& message);
  void request_flush();
  void after_flush();
  void watch_for_room();

  bool is_abandoned() const;
  template <class Handler, class... Arguments>
  void call(const Handler& handler, Arguments&&... arguments) {
    Connection lent(*this);
    if (handler && !is_abandoned()) handler(lent, std::forward<Arguments>(arguments)...);
  }

  void open();
  void begin_close();
  void check_close_progress(std::uint32_t progress_before);
  std::uint32_t progress() const { return sender_.packets_sent() + receiver_.packets_received(); }
  bool has_closed_gracefully() const;
  void shut_down();
  Error outcome() const;
  void finish(const Error& outcome);

  // Set once.
  const Birth birth_;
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

  // The poller's.
  Phase phase_ = Phase::live;
  bool opened_ = false;  // a packet has arrived
  bool flush_requested_ = false;
  bool closing_ = false;
  bool watching_for_room_ = false;
  bool discarding_ = false;  // what arrives is no longer delivered
  bool peer_hung_up_ = false;
  bool peer_said_goodbye_ = false;
  Handlers handlers_;
  Receiver receiver_;
  Sender sender_;
  std::shared_ptr<Link> link_;  // after the sender, so that it is destroyed before the blocks that it may still read
  std::weak_ptr<ControlChannel> channel_;
  Error first_error_;
};

inline bool Endpoint::is_abandoned() const {
  const std::int64_t handles = handles_.load();
  return handles <= 0 && (handles < 0 || listener_alive_ == nullptr || !listener_alive_->load());
}

}  // namespace cqpoll::detail
