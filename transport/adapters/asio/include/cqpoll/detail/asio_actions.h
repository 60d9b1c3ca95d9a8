#pragma once

// This header is private. An action is the work of one call on a stream or an acceptor. The blocking form and the
// asynchronous form of a call use the same action.
#include <sys/socket.h>

#include <array>
#include <boost/asio/buffer.hpp>
#include <boost/asio/error.hpp>
#include <boost/system/error_code.hpp>
#include <tuple>

#include "cqpoll/transport.h"

namespace cqpoll::detail {

class IoObject;
class Monitor;
class Pipe;

class Action {
 public:
  // Actions of the same direction end in the order in which they began.
  enum class Direction : std::uint8_t { in, out };

  explicit Action(Direction in_or_out) : direction(in_or_out) {}

  // Called once, by the thread that starts the action. If this sets `error`, the action ends without an attempt.
  virtual void begin(IoObject& /*object*/) {}
  // Tries the action without blocking. Any thread may call, with the monitor's lock. Returns true if the action has
  // ended, and false if it must be attempted again after the monitor's next change.
  virtual bool attempt(Monitor& monitor) = 0;
  // The arguments for the completion handler. An action that has more results hides this function with its own.
  auto outcome() const { return std::tuple(error); }

  Direction direction;
  boost::system::error_code error;

 protected:
  ~Action() = default;
};

// Action::attempt() for a read and for a write. Each returns true if the transfer has ended.
bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::mutable_buffer> buffers, std::size_t& read,
                      boost::system::error_code& error);
bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::const_buffer> buffers, std::size_t& written,
                      boost::system::error_code& error);

// A read or a write may be partial, so the action keeps only the first few buffers of the sequence.
template <class Buffer, class Sequence>
class TransferAction final : public Action {
 public:
  TransferAction(const Sequence& sequence, int flags)
      : Action(std::is_same_v<Buffer, boost::asio::const_buffer> ? Direction::out : Direction::in) {
    if ((flags & ~MSG_NOSIGNAL) != 0) error = boost::asio::error::operation_not_supported;
    const auto end = boost::asio::buffer_sequence_end(sequence);
    for (auto next = boost::asio::buffer_sequence_begin(sequence); next != end && count_ < buffers_.size(); ++next) {
      if (const Buffer buffer(*next); buffer.size() != 0) buffers_[count_++] = buffer;
    }
  }
  bool attempt(Monitor& monitor) override {
    return count_ == 0 ||
           attempt_transfer(monitor, std::span<const Buffer>(buffers_.data(), count_), transferred, error);
  }
  auto outcome() const { return std::tuple(error, transferred); }

  std::size_t transferred = 0;

 private:
  std::array<Buffer, std::is_convertible_v<Sequence, Buffer> ? 1 : 16> buffers_;
  std::size_t count_ = 0;
};

template <class Sequence>
using ReadAction = TransferAction<boost::asio::mutable_buffer, Sequence>;
template <class Sequence>
using WriteAction = TransferAction<boost::asio::const_buffer, Sequence>;

struct ReceiveAction final : Action {
  ReceiveAction() : Action(Direction::in) {}
  bool attempt(Monitor& monitor) override;
  auto outcome() { return std::tuple(error, std::move(message)); }

  Message message;
};

struct SendAction final : Action {
  explicit SendAction(Message&& to_send) : Action(Direction::out), message(std::move(to_send)) {}
  bool attempt(Monitor& monitor) override;

  Message message;
};

struct WaitAction final : Action {
  using Action::Action;
  bool attempt(Monitor& monitor) override;
};

struct ConnectAction final : Action {
  ConnectAction(std::string to, ConnectOptions how)
      : Action(Direction::out), address(std::move(to)), options(std::move(how)) {}
  void begin(IoObject& object) override;
  bool attempt(Monitor& monitor) override;

  std::string address;
  ConnectOptions options;
};

// An AcceptedPipe closes its pipe unless a stream adopts the pipe. The deleter holds the reference that keeps the pipe
// alive.
struct ClosePipe {
  std::shared_ptr<Pipe> pipe;
  void operator()(Pipe* unwanted) const;
};
using AcceptedPipe = std::unique_ptr<Pipe, ClosePipe>;

struct AcceptAction : Action {
  AcceptAction() : Action(Direction::in) {}
  AcceptAction(AcceptAction&&) = default;
  virtual ~AcceptAction() = default;
  bool attempt(Monitor& monitor) override;

  AcceptedPipe accepted;
};

}  // namespace cqpoll::detail
