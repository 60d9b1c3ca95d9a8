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

// Each returns whether it has ended.
bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::mutable_buffer> buffers, std::size_t& read,
                      boost::system::error_code& error);
bool attempt_transfer(Monitor& monitor, std::span<const boost::asio::const_buffer> buffers, std::size_t& written,
                      boost::system::error_code& error);

// A read or a write may be partial, so it takes only the first few buffers.
template <class Buffer, class Sequence>
class TransferAction final : public Action {
 public:
  explicit TransferAction(const Sequence& sequence)
      : Action(std::is_same_v<Buffer, boost::asio::const_buffer> ? Lane::out : Lane::in) {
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
