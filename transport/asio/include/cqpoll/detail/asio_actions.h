#pragma once

// Not for users: what each operation of a stream or an acceptor does, whether it is waited for or has a handler.
#include <array>
#include <boost/asio/buffer.hpp>
#include <boost/system/error_code.hpp>
#include <tuple>

#include "cqpoll/transport.h"

namespace cqpoll::detail {

class IoObject;
class Monitor;
class Pipe;

class Action {
 public:
  // Actions of one lane end in the order in which they began.
  enum class Lane : std::uint8_t { in, out };

  explicit Action(Lane in_lane) : lane(in_lane) {}

  // Once, first. If it sets `error`, that is all.
  virtual void begin(IoObject& /*object*/) {}
  // With the monitor's lock, on any thread. Returns whether it has ended.
  virtual bool attempt(Monitor& monitor) = 0;
  // What its handler is given.
  auto outcome() const { return std::tuple(error); }

  Lane lane;
  boost::system::error_code error;

 protected:
  ~Action() = default;
};

// A read or a write may be partial, so it takes only the first few buffers.
template <class Buffer>
class ByteAction : public Action {
 public:
  template <class Sequence>
  explicit ByteAction(const Sequence& sequence)
      : Action(std::is_same_v<Buffer, boost::asio::const_buffer> ? Lane::out : Lane::in) {
    const auto end = boost::asio::buffer_sequence_end(sequence);
    for (auto next = boost::asio::buffer_sequence_begin(sequence); next != end && count_ < buffers_.size(); ++next) {
      if (const Buffer buffer(*next); buffer.size() != 0) buffers_[count_++] = buffer;
    }
  }
  auto outcome() const { return std::tuple(error, transferred); }

  std::size_t transferred = 0;

 protected:
  ~ByteAction() = default;
  std::span<const Buffer> buffers() const { return {buffers_.data(), count_}; }

 private:
  std::array<Buffer, 16> buffers_;
  std::size_t count_ = 0;
};

struct ReadAction final : ByteAction<boost::asio::mutable_buffer> {
  using ByteAction::ByteAction;
  bool attempt(Monitor& monitor) override;
};

struct WriteAction final : ByteAction<boost::asio::const_buffer> {
  using ByteAction::ByteAction;
  bool attempt(Monitor& monitor) override;
};

struct ReceiveAction final : Action {
  ReceiveAction() : Action(Lane::in) {}
  bool attempt(Monitor& monitor) override;
  auto outcome() { return std::tuple(error, std::move(message)); }

  Message message;
};

struct SendAction final : Action {
  explicit SendAction(Message&& to_send) : Action(Lane::out), message(std::move(to_send)) {}
  bool attempt(Monitor& monitor) override;

  Message message;
};

struct WaitAction final : Action {
  using Action::Action;
  bool attempt(Monitor& monitor) override;
};

struct ConnectAction final : Action {
  ConnectAction(std::string to, ConnectOptions how)
      : Action(Lane::out), address(std::move(to)), options(std::move(how)) {}
  void begin(IoObject& object) override;
  bool attempt(Monitor& monitor) override;

  std::string address;
  ConnectOptions options;
};

// A pipe that is closed if nobody takes it over.
struct ClosePipe {
  std::shared_ptr<Pipe> pipe;
  void operator()(Pipe* unwanted) const;
};
using AcceptedPipe = std::unique_ptr<Pipe, ClosePipe>;

struct AcceptAction : Action {
  AcceptAction() : Action(Lane::in) {}
  AcceptAction(AcceptAction&&) = default;
  virtual ~AcceptAction() = default;
  bool attempt(Monitor& monitor) override;

  AcceptedPipe accepted;
};

}  // namespace cqpoll::detail
