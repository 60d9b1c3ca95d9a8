#pragma once

#include "transport/adapters/stream/pipe.h"

namespace cqpoll::detail {

// A listener whose connections wait until they are taken.
class Backlog final : public Monitor, public std::enable_shared_from_this<Backlog> {
 public:
  // Beyond this many that wait, callers are refused.
  static constexpr std::size_t kLongest = 4096;

  explicit Backlog(const Transport& transport) : transport_(transport) {}
  // Without the lock. Throws Error.
  static std::shared_ptr<Backlog> listen(const Transport& transport, std::string_view address, ListenOptions options);

  const std::string& address() const { return address_; }
  // Also soon after its runtime has stopped, or its scope has closed.
  bool is_closed() const { return is_closed_; }
  // Null if none waits.
  std::shared_ptr<Pipe> take();
  void close(Lock lock) override;

 private:
  void watch();
  bool is_full();
  Handlers admit(const Connection& connection);

  const Transport transport_;
  Listener listener_;
  std::string address_;
  Ring<std::shared_ptr<Pipe>> waiting_;
  bool is_closed_ = false;
};

}  // namespace cqpoll::detail
