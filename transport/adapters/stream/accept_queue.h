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
class AcceptQueue final : public Monitor, public std::enable_shared_from_this<AcceptQueue> {
 public:
  // While this many connections wait, new peers are refused.
  static constexpr std::size_t kMaxWaiting = 4096;

  explicit AcceptQueue(const Transport& transport) : transport_(transport) {}
  // Starts to listen. Throws Error.
  static std::shared_ptr<AcceptQueue> listen(const Transport& transport, std::string_view address,
                                             ListenOptions options);

  // The address never changes, so this needs no lock.
  const std::string& address() const { return address_; }
  // True after close(), and soon after the listener's runtime has stopped or its scope has closed.
  bool is_closed() const { return is_closed_; }
  // Returns the connection that has waited longest, which the caller must close. Returns null if the queue is empty.
  std::shared_ptr<Pipe> take();
  // Closes the listener and the connections that still wait.
  void close(Lock lock) override;

 private:
  // These take the lock themselves.
  void watch();
  bool is_full();
  Handlers on_accept(const Connection& connection);

  const Transport transport_;
  Listener listener_;
  std::string address_;
  Fifo<std::shared_ptr<Pipe>> waiting_;
  bool is_closed_ = false;
};

}  // namespace cqpoll::detail
