#pragma once

#include "transport/stream/pipe.h"

namespace cqpoll::detail {

// A listener whose connections wait until they are taken.
class Backlog final : public Monitor {
 public:
  // Beyond this many that wait, callers are refused.
  static constexpr std::size_t kLongest = 4096;

  // Without the lock. Throws Error.
  static std::shared_ptr<Backlog> listen(const Transport& transport, std::string_view address, ListenOptions options);

  const std::string& address() const { return address_; }
  bool is_closed() const { return is_closed_; }
  // Null if none waits.
  std::shared_ptr<Pipe> take();
  void close(Lock lock) override;

 private:
  bool is_full();
  Handlers admit(const Connection& connection);

  Listener listener_;
  std::string address_;
  Ring<std::shared_ptr<Pipe>> waiting_;
  bool is_closed_ = false;
};

}  // namespace cqpoll::detail
