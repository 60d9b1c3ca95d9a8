#pragma once

// RPC for the services that protoc generates with `option cc_generic_services = true`.
#include <google/protobuf/service.h>

#include <mutex>

#include "cqpoll/transport.h"

namespace cqpoll::detail {
class Caller;
class ServerCore;
class Session;
}  // namespace cqpoll::detail

namespace cqpoll::rpc {

// One call's settings and outcome, on either side. Reset() it before another call. Safe on any thread.
class Controller final : public google::protobuf::RpcController {
 public:
  using Clock = std::chrono::steady_clock;

  // The client's.
  void Reset() override;
  // In place of ChannelOptions::timeout.
  void set_timeout(std::chrono::milliseconds timeout);
  // Ends the call with Errc::cancelled, here and now, and tells the server.
  void StartCancel() override;
  bool Failed() const override;
  std::string ErrorText() const override;
  Error error() const;
  // False if no handler was given the request, so that it is safe to make the call again.
  bool may_have_run() const;

  // The handler's. The client gets Errc::call_failed with this text.
  void SetFailed(const std::string& reason) override;
  // The client has cancelled or gone, or its deadline has passed.
  bool IsCanceled() const override;
  // Once: on the poller when the server learns of that, or else after the reply.
  void NotifyOnCancel(google::protobuf::Closure* callback) override;
  std::optional<Clock::time_point> deadline() const;

 private:
  friend detail::Caller;
  friend detail::Session;

  struct State {
    std::optional<Error> error;
    bool is_cancelled = false;
    bool may_have_run = false;
    std::optional<std::chrono::milliseconds> timeout;
    std::weak_ptr<detail::Caller> caller;
    std::uint64_t call = 0;
    std::optional<Clock::time_point> deadline;
    google::protobuf::Closure* on_cancel = nullptr;
  };

  mutable std::mutex mutex_;
  State state_;
};

struct ChannelOptions {
  // For each call, up to a day; 0 is none. A server that is dead or frozen fails its calls without one.
  std::chrono::milliseconds timeout{0};
  // Between attempts to connect. It doubles with each failure, and is shortened at random by up to half.
  std::chrono::milliseconds first_backoff{10};
  std::chrono::milliseconds longest_backoff{1000};
  // Calls beyond this many unfinished ones fail with Errc::would_block.
  std::size_t max_calls = 65'536;
  ConnectOptions connect;
};

// Carries any number of calls at once on one connection, and connects again when a call finds none. A call that was
// sent is never sent again. Safe on any thread.
class Channel final : public google::protobuf::RpcChannel {
 public:
  // Begins to connect. Throws Error for a bad address or option.
  Channel(const Transport& transport, std::string address, const ChannelOptions& options = {});
  // Unfinished calls end with Errc::cancelled. Unless this is a callback, every `done` has then returned.
  ~Channel() override;  // NOLINT(bugprone-exception-escape)

  // `done` runs once, and must not block: on a poller, or on the thread whose call ended this one, which may be this
  // very call. Without it, this blocks until the call has ended, which is not for the thread that has to drive the
  // poller. `request` is not needed once this has returned.
  void CallMethod(const google::protobuf::MethodDescriptor* method, google::protobuf::RpcController* controller,
                  const google::protobuf::Message* request, google::protobuf::Message* response,
                  google::protobuf::Closure* done) override;

  // Of its connection, while it has one.
  ConnectionInfo info() const;

 private:
  std::shared_ptr<detail::Caller> caller_;
};

// Takes a task on the poller, to run it soon on some thread. It must not block or throw.
using Executor = std::function<void(std::function<void()>)>;
// Handlers then run on the poller itself. That is the fastest, and one that blocks holds up every connection there.
inline constexpr std::nullptr_t kInline = nullptr;

struct ServerOptions {
  // Unfinished calls of one connection. Further ones are refused with Errc::would_block.
  std::size_t max_calls = 65'536;
  // The same for the bytes of their requests, and of the replies that wait for the client to read.
  std::size_t max_bytes = std::size_t{1} << 30;
  ListenOptions listen;
};

// A handler must not throw, and runs `done` once: on any thread and at any time, even after the server has gone.
class Server {
 public:
  // The services stay yours, and must outlive it. Throws Error.
  Server(const Transport& transport, std::string_view address, const std::vector<google::protobuf::Service*>& services,
         Executor executor, const ServerOptions& options = {});
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  // Cancels unfinished calls, and waits for handlers that are running; so it is not for them to call.
  ~Server();

  // "HOST:PORT", with the port that the system chose if 0 was asked for.
  std::string address() const { return listener_.address(); }

 private:
  std::shared_ptr<detail::ServerCore> core_;
  Listener listener_;
};

}  // namespace cqpoll::rpc
