#pragma once

#include <atomic>
#include <condition_variable>
#include <unordered_map>

#include "cqpoll/protobuf.h"

namespace cqpoll::detail {

// What a server's connections share. Any thread.
class ServerCore : public std::enable_shared_from_this<ServerCore> {
 public:
  struct Method {
    google::protobuf::Service* service;
    const google::protobuf::MethodDescriptor* descriptor;
  };

  // Throws Error.
  ServerCore(const std::vector<google::protobuf::Service*>& services, rpc::Executor handlers_on,
             const rpc::ServerOptions& options);

  const Method* find(std::string_view name) const;
  Handlers accept(const Connection& connection);

  // Around a handler on the executor. Returns false once the server has closed.
  bool enter();
  void leave();
  bool is_closed() const { return is_closed_.load(); }
  void close();
  void await_handlers();

  const rpc::Executor executor;
  const std::size_t max_calls;
  const std::size_t max_bytes;

 private:
  std::unordered_map<std::string_view, Method> methods_;
  std::atomic<bool> is_closed_{false};
  std::mutex mutex_;
  std::condition_variable has_left_;
  std::size_t running_ = 0;
  std::vector<std::weak_ptr<Session>> sessions_;
};

}  // namespace cqpoll::detail
