#pragma once

// RPC for the services that protoc generates with `option cc_generic_services = true`.
#include <google/protobuf/service.h>

#include <mutex>

#include "cqpoll/transport.h"

namespace cqpoll::detail {
class ClientCore;
class ServerCore;
class Session;
}  // namespace cqpoll::detail

namespace cqpoll::rpc {

// The settings and the outcome of one call, on the client or on the server. Call Reset() before you use a controller
// for another call. Any thread may call.
class Controller final : public google::protobuf::RpcController {
 public:
  using Clock = std::chrono::steady_clock;

  // This first group is for the client.
  void Reset() override;
  // Overrides ChannelOptions::timeout for this call.
  void set_timeout(std::chrono::milliseconds timeout);
  // Ends the call with Errc::cancelled and tells the server. The call's `done` runs on this thread, inside this
  // function.
  void StartCancel() override;
  bool Failed() const override;
  std::string ErrorText() const override;
  Error error() const;
  // False if no handler was given the request, in which case it is safe to make the call again.
  bool may_have_run() const;

  // The remaining calls are for the server's handler.
  //
  // Makes the client's call fail with Errc::call_failed and this text.
  void SetFailed(const std::string& reason) override;
  // True if the client has cancelled the call or gone away, or if the call's deadline has passed.
  bool IsCanceled() const override;
  // `callback` runs exactly once. It runs when the server learns that the call is cancelled, normally on the poller, or
  // inside this function if the server knows already. If the call is never cancelled, it runs after the reply.
  void NotifyOnCancel(google::protobuf::Closure* callback) override;
  std::optional<Clock::time_point> deadline() const;

 private:
  friend detail::ClientCore;
  friend detail::Session;

  struct State {
    std::optional<Error> error;
    bool is_cancelled = false;
    bool may_have_run = false;
    std::optional<std::chrono::milliseconds> timeout;
    std::weak_ptr<detail::ClientCore> client;
    std::uint64_t call = 0;
    std::optional<Clock::time_point> deadline;
    google::protobuf::Closure* on_cancel = nullptr;
  };

  mutable std::mutex mutex_;
  State state_;
};

struct ChannelOptions {
  // The timeout of each call, at most a day; 0 means no timeout. Calls to a dead or frozen server fail even without a
  // timeout.
  std::chrono::milliseconds timeout{0};
  // The wait between attempts to connect. The wait doubles with each failure, up to `longest_backoff`, and is shortened
  // at random by up to half.
  std::chrono::milliseconds first_backoff{10};
  std::chrono::milliseconds longest_backoff{1000};
  // While this many calls are unfinished, new calls fail with Errc::would_block.
  std::size_t max_calls = 65'536;
  ConnectOptions connect;
};

// Carries any number of calls at once on one connection, and connects again when a call finds no connection. A call
// that was sent is never sent again. Any thread may call.
class Channel final : public google::protobuf::RpcChannel {
 public:
  // Begins to connect. Throws Error for a bad address or option.
  Channel(const Transport& transport, std::string address, const ChannelOptions& options = {});
  // Unfinished calls end with Errc::cancelled. Every `done` has returned by the time the destructor returns, unless the
  // destructor runs in a poller's callback. In a forked child, the destructor runs no `done`.
  ~Channel() override;

  // `done` runs exactly once, and must not block. It runs on a poller, or inside the function that ended the call, such
  // as StartCancel(), the channel's destructor or CallMethod() itself.
  //
  // If `done` is null, CallMethod() blocks until the call has ended. Do not make such a call on a thread that has to
  // drive the poller. In both forms, `request` is not needed after CallMethod() has returned.
  void CallMethod(const google::protobuf::MethodDescriptor* method, google::protobuf::RpcController* controller,
                  const google::protobuf::Message* request, google::protobuf::Message* response,
                  google::protobuf::Closure* done) override;

  // Describes the channel's connection. The result is empty while the channel has no connection.
  ConnectionInfo info() const;

 private:
  std::shared_ptr<detail::ClientCore> core_;
};

// The server calls its executor on the poller, with a task that the executor should run soon on some thread. The
// executor must not block or throw.
using Executor = std::function<void(std::function<void()>)>;
// Pass this as the executor to run handlers on the poller itself. This is the fastest choice, but a handler that blocks
// holds up every connection on that poller.
inline constexpr std::nullptr_t kInline = nullptr;

struct ServerOptions {
  // While a connection has this many unfinished calls, its new calls are refused with Errc::would_block.
  std::size_t max_calls = 65'536;
  // New calls are also refused while the server holds this much memory for the connection, in unfinished calls and in
  // replies that wait for the client to read. While the replies alone hold this much, no further handler begins, and a
  // reply whose handler has returned already is replaced with Errc::would_block.
  std::size_t max_bytes = std::size_t{1} << 30;
  ListenOptions listen;
};

// A handler must not throw, and must run `done` exactly once. The handler may do so on any thread and at any time, even
// after the server has been destroyed.
class Server {
 public:
  // You keep ownership of the services, which must outlive the server. Throws Error.
  Server(const Transport& transport, std::string_view address, const std::vector<google::protobuf::Service*>& services,
         Executor executor, const ServerOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Cancels unfinished calls, and waits for the handlers that are running on other threads. The replies that have been
  // made by then are delivered.
  ~Server();

  // Returns "HOST:PORT". If you asked for port 0, this has the port that the system chose.
  std::string address() const { return listener_.address(); }

 private:
  std::shared_ptr<detail::ServerCore> core_;
  Listener listener_;
};

}  // namespace cqpoll::rpc
