#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "cqpoll/transport.h"
#include "transport/adapters/stream/fifo.h"
#include "transport/adapters/stream/monitor.h"
#include "transport/adapters/stream/pipe.h"

namespace cqpoll::detail {

// A listener, and the open connections that wait for the application to accept them. Any thread may call, with the
// monitor's lock unless a comment says otherwise.
//
// The queue and its listener's hooks own each other, so the owner must call close() to free them.
class AcceptQueue final : public Monitor {
 public:
  // While this many connections wait, new peers are refused.
  static constexpr std::size_t kMaxWaiting = 4096;

  // Starts to listen. The `on_close` of the options is called after the queue has closed. Throws Error.
  static std::shared_ptr<AcceptQueue> listen(const Transport& transport, std::string_view address,
                                             ListenOptions options);

  // The address never changes, so this needs no lock.
  const std::string& address() const { return address_; }
  // True after close(), and once the listener has stopped accepting for any other reason, such as a runtime that stops
  // or a scope that closes.
  bool is_closed() const { return is_closed_; }
  // Returns the connection that has waited longest, which the caller must close. Returns null if the queue is empty.
  std::shared_ptr<Pipe> take();
  // Closes the listener, and aborts the connections that still wait. It may be called more than once.
  void close(Lock lock) override;

 private:
  // These take the lock themselves.
  bool is_full();
  Handlers on_accept(const Connection& connection);

  Listener listener_;
  std::string address_;
  Fifo<std::shared_ptr<Pipe>> waiting_;
  bool is_closed_ = false;
};

}  // namespace cqpoll::detail
