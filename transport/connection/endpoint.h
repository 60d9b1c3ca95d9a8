#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "cqpoll/connection.h"
#include "runtime/resource.h"
#include "transport/connection/close_handshake.h"
#include "transport/connection/connection_context.h"
#include "transport/connection/handler_set.h"
#include "transport/connection/rx_queue.h"
#include "transport/connection/sender.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// What an endpoint asks of the socket that carried its hellos. The background poller makes these calls.
class ControlChannel {
 public:
  // Closes the socket, which tells the peer at once that the connection has ended.
  virtual void hang_up() noexcept = 0;
  // Tells the server that the offered link does not work, and gives the endpoint an in-band lane instead.
  virtual void fall_back(const std::string& reason) = 0;

 protected:
  ~ControlChannel() = default;
};

// What the hellos have settled for a connection, apart from its lane.
struct ConnectionTerms {
  ConnectionInfo info;
  Features features = 0;  // the bits that both hellos have
};

// One side of a connection. It owns the connection's parts and its lane, and decides how the connection opens and ends.
// One poller owns this state, and other threads reach it through that poller's tasks.
class Endpoint final : public Resource, public LaneOwner, RxQueue::Observer {
 public:
  // `listener` is null on the side that connects.
  Endpoint(std::shared_ptr<ConnectionContext> context, Shard& shard, std::string peer_address, Handlers handlers,
           std::shared_ptr<const ListenerState> listener);

  // Any thread may call this group.
  std::shared_ptr<Endpoint> share() { return std::static_pointer_cast<Endpoint>(shared_from_this()); }
  const PollerHandle& poller() const { return shard_.poller(); }
  const ConnectionRecord& record() const { return record_; }
  HandlerSet& handlers() { return handlers_; }
  Sender& sender() { return sender_; }
  // Closes the connection gracefully, and calls no handler but on_release from now on.
  void release(const ReleaseToken& token) override;
  // Runs `action(*this)` on the poller. Returns false if the poller is not running.
  template <class Action>
  bool post(Action action) {
    return shard_.post([self = share(), action = std::move(action)]() mutable { action(*self); });
  }

  // Only the poller may make the remaining calls. This group is for the handshake, in endpoint_opening.cc.

  // Adds the endpoint to its shard. The connection fails unless it opens within `timeout`.
  void start(std::weak_ptr<ControlChannel> channel, std::chrono::milliseconds timeout);
  // Begins to probe the lane. The lane replaces any earlier lane, whose probe has not succeeded.
  void attach_lane(std::shared_ptr<Lane> lane, ConnectionTerms terms);
  // Stops probing the lane, if the handshake can fall back to another.
  void give_up_lane(const std::string& reason);
  // The peer has closed the control channel.
  void on_hang_up();

  // This group is for the user's calls.
  void begin_close();
  void close_if_abandoned();
  void set_paused(bool is_paused);
  // Delivers nothing more, not even the rest of the current packet. Because that loses messages, `cause` becomes the
  // connection's outcome unless it has an earlier error.
  void discard_input(const Error& cause);
  void fail(const Error& error) override;

 private:
  // However a connection ends, it first drains its lane until every packet that had arrived has been seen. After that
  // it is closed, and it leaves the shard once the device has finished with the lane's buffers too.
  enum class State : std::uint8_t { connecting, open, draining, draining_after_hang_up, closed };

  void on_lane_up() override;
  Violation on_end_seen() override;
  void on_sent(std::uint32_t request_number) override;
  void on_violation(Violation violation) override;
  void on_link_failure() override;
  void on_flushed() override;
  void on_drained() override;
  void transmit() override;
  void tick() override;
  bool awaits_flush() const override { return state_ > State::open && state_ < State::closed; }
  void finish_stop() override;
  void on_peer_end() override;
  Violation on_operation(const Message& operation) override;

  void reap_current_lane();
  void apply_pause();
  void begin_drain(State draining);
  Error outcome() const;
  void fail_operations();

  const std::shared_ptr<ConnectionContext> context_;
  Shard& shard_;
  ConnectionRecord record_;
  HandlerSet handlers_;
  Sender sender_;

  // Only the poller uses the remaining members.
  State state_ = State::connecting;
  bool is_paused_ = false;  // as the user asked; apply_pause() decides whether the lane is paused
  Features features_ = 0;
  RxQueue rx_queue_;
  CloseHandshake close_;
  std::shared_ptr<Lane> lane_;  // declared after the sender, so that it is destroyed before the memory that it may use
  std::weak_ptr<ControlChannel> channel_;
  ShardTimer timer_;  // for the deadline of the opening, and later for the drain
};

}  // namespace cqpoll::detail
