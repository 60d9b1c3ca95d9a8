#pragma once

#include <cstdlib>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>

#include "transport/adapters/grpc/addresses.h"
#include "transport/adapters/grpc/context.h"
#include "transport/adapters/grpc/slice_io.h"

namespace cqpoll::detail {

// gRPC's view of an open Pipe or PlainSocket. An operation that can finish at once does so. One that cannot is tried
// again at each change of the stream, by the thread that made the change. Any thread may call, and the stream's lock
// guards the endpoint's state.
template <class Stream>
class GrpcEndpoint final : public EventEngine::Endpoint, private Monitor::Observer {
 public:
  GrpcEndpoint(std::shared_ptr<GrpcContext> context, std::shared_ptr<Stream> stream, const ResolvedAddress& peer,
               std::string target, const ConnectionInfo& info)
      : context_(std::move(context)),
        stream_(std::move(stream)),
        local_(parse_address(info.local_address)),
        peer_(peer),
        row_(context_->connections, {std::move(target), uri_of(peer), info}),
        may_complete_inline_(std::is_same_v<Stream, PlainSocket> || context_->options.read_on_pollers) {
    const Monitor::Lock held = stream_->lock();
    stream_->observe(this);
  }

  // gRPC may call this with its locks held, and from inside one of the endpoint's callbacks. So it waits for nothing.
  // The stream still delivers what has been written, which ends with a GOAWAY frame or the last call's status.
  ~GrpcEndpoint() override {
    if (stream_->is_inherited()) return;
    Monitor::Lock held = stream_->lock();
    stream_->observe(nullptr);
    for (Operation* pending : {&read_, &write_}) {
      if (pending->done) complete_on_pool(std::move(pending->done), absl::CancelledError("the endpoint is closed"));
    }
    stream_->close(std::move(held));
  }

  bool Read(StatusCallback done, SliceBuffer* buffer, ReadArgs /*hints*/) override {
    buffer->Clear();
    return start(read_, {std::move(done), buffer}, &GrpcEndpoint::attempt_read);
  }
  bool Write(StatusCallback done, SliceBuffer* data, WriteArgs /*hints*/) override {
    return start(write_, {std::move(done), data}, &GrpcEndpoint::attempt_write);
  }

  const ResolvedAddress& GetPeerAddress() const override { return peer_; }
  const ResolvedAddress& GetLocalAddress() const override { return local_; }
  std::shared_ptr<TelemetryInfo> GetTelemetryInfo() const override { return nullptr; }

 private:
  struct Operation {
    StatusCallback done;  // empty unless the operation is pending
    SliceBuffer* buffer = nullptr;
  };
  using Attempter = Attempt (GrpcEndpoint::*)(SliceBuffer&);

  Attempt attempt_read(SliceBuffer& buffer) {
    Attempt outcome = try_read(*stream_, buffer);
    if (outcome && !outcome->ok()) has_read_failed_ = true;
    return outcome;
  }

  // A failed write makes gRPC fail every call, even one whose response has arrived and waits to be read. A peer that
  // answers and then closes would cause that. So a write that fails counts as done until a read has reported the end,
  // which it is about to do.
  Attempt attempt_write(SliceBuffer& data) {
    const Attempt outcome = try_write(*stream_, data);
    return outcome && !has_read_failed_ ? absl::OkStatus() : outcome;
  }

  // Returns true if the operation has succeeded, and its callback must then not run.
  bool start(Operation& pending, Operation operation, Attempter attempt) {
    if (stream_->is_inherited()) {
      complete_on_pool(std::move(operation.done), unavailable("the connection belongs to the parent of this process"));
      return false;
    }
    const Monitor::Lock held = stream_->lock();
    if (pending.done) std::abort();  // gRPC's contract for a second read or write
    Attempt outcome = (this->*attempt)(*operation.buffer);
    if (outcome && outcome->ok()) return true;
    if (outcome) {
      complete_on_pool(std::move(operation.done), std::move(*outcome));
    } else {
      pending = std::move(operation);
    }
    return false;
  }

  // Either callback may destroy the endpoint.
  void on_change(Monitor::Lock lock) override {
    StatusCallback on_read = resume(read_, &GrpcEndpoint::attempt_read);
    StatusCallback on_written = resume(write_, &GrpcEndpoint::attempt_write);
    lock.unlock();
    if (on_read) on_read(absl::OkStatus());
    if (on_written) on_written(absl::OkStatus());
  }

  // Returns the callback if the operation has succeeded and the caller is to run it. A failure always goes to the pool,
  // because gRPC then ends every call and destroys the connection, which is too much work for a poller.
  StatusCallback resume(Operation& pending, Attempter attempt) {
    Attempt outcome = pending.done ? (this->*attempt)(*pending.buffer) : std::nullopt;
    if (!outcome) return nullptr;
    StatusCallback done = std::exchange(pending.done, nullptr);
    if (outcome->ok() && may_complete_inline_) return done;
    complete_on_pool(std::move(done), std::move(*outcome));
    return nullptr;
  }

  void complete_on_pool(StatusCallback done, absl::Status status) {
    context_->native->Run([done = std::move(done), status = std::move(status)]() mutable { done(std::move(status)); });
  }

  const std::shared_ptr<GrpcContext> context_;
  const std::shared_ptr<Stream> stream_;
  const ResolvedAddress local_;
  const ResolvedAddress peer_;
  const GrpcConnectionTable::Row row_;
  const bool may_complete_inline_;
  Operation read_;
  Operation write_;
  bool has_read_failed_ = false;
};

// The streams of these two must have opened, and the caller must not hold the lock.
inline std::unique_ptr<EventEngine::Endpoint> make_endpoint(std::shared_ptr<GrpcContext> context,
                                                            const std::shared_ptr<Pipe>& pipe, std::string target) {
  // gRPC interleaves its calls only among the bytes that it has not written yet. A long queue would delay small calls
  // and pings, and its bytes would leave the cache before the poller copies them.
  constexpr std::size_t kSendQueueBytes = 1024 * 1024;
  Monitor::Lock held = pipe->lock();
  pipe->connection().limit_send_queue(kSendQueueBytes);
  // gRPC runs handlers and callbacks on its own threads, which must not wait for the end of a poller's spinning.
  pipe->connection().poller().yield_when_idle();
  held.unlock();
  return std::make_unique<GrpcEndpoint<Pipe>>(std::move(context), pipe, parse_address(pipe->peer_address()),
                                              std::move(target), pipe->info());
}

inline std::unique_ptr<EventEngine::Endpoint> make_endpoint(std::shared_ptr<GrpcContext> context,
                                                            const std::shared_ptr<PlainSocket>& socket,
                                                            std::string target, std::string why_plain) {
  const ConnectionInfo info{.backend = "plain",
                            .fallback_reason = std::move(why_plain),
                            .local_address = host_and_port_of(socket->local_address())};
  return std::make_unique<GrpcEndpoint<PlainSocket>>(std::move(context), socket, socket->peer_address(),
                                                     std::move(target), info);
}

}  // namespace cqpoll::detail
