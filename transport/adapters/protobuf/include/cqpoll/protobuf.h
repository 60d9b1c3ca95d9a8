#pragma once

// RPC for the services that protoc generates with `option cc_generic_services = true`.
#include <google/protobuf/service.h>

#include <atomic>
#include <mutex>

#include "cqpoll/method_stats.h"
#include "cqpoll/transport.h"

namespace cqpoll::detail {
class ClientCore;
class ServerCore;
class Session;
}  // namespace cqpoll::detail

namespace cqpoll::rpc {

// Keys and values may hold any bytes. On brpc's wire these are the user fields.
using Metadata = std::map<std::string, std::string, std::less<>>;
// The limits for one request or reply. The second is for all keys and values together.
inline constexpr std::size_t kMaxMetadataEntries = 1024;
inline constexpr std::size_t kMaxMetadataBytes = 256 * 1024;

// The settings and the outcome of one call, on the client or on the server. Call Reset() before you use a controller
// for another call. Any thread may call. The controller that a handler is given is always of this class.
class Controller final : public google::protobuf::RpcController {
 public:
  using Clock = std::chrono::steady_clock;

  // What travels beside the protobufs. The client fills in the request's before the call, and may use the response's
  // from `done` on. The handler may use all four until it runs `done`. Only one thread at a time may use them.
  //
  // An attachment is never copied, and the client's stays in the controller until Reset(). A call that fails returns
  // its metadata, but no attachment.
  Message& request_attachment() { return request_attachment_; }
  Message& response_attachment() { return response_attachment_; }
  Metadata& request_metadata() { return request_metadata_; }
  Metadata& response_metadata() { return response_metadata_; }

  // This group is for the client.
  void Reset() override;
  // Overrides ChannelOptions::timeout for this call.
  void set_timeout(std::chrono::milliseconds timeout);
  // Ends the call with Errc::cancelled and tells the server. The call's `done` runs on this thread, inside this
  // function.
  void StartCancel() override;
  bool Failed() const override { return has_failed_.load(); }
  std::string ErrorText() const override;
  Error error() const;
  // The code that the handler gave to fail(), or 0. On brpc's wire it is the error code of any reply.
  std::int32_t application_code() const;
  // False if no handler was given the request, in which case it is safe to make the call again. A brpc server is
  // believed if it gives one of its codes for a refusal, although its handlers can set those too.
  bool may_have_run() const { return may_have_run_.load(); }

  // The remaining calls are for the server's handler.
  //
  // Both make the client's call fail with Errc::call_failed and this text.
  void SetFailed(const std::string& reason) override { fail(0, reason); }
  void fail(std::int32_t application_code, const std::string& reason);
  // True if the client has cancelled the call or gone away, or if the call's deadline has passed.
  bool IsCanceled() const override;
  // `callback` runs exactly once. It runs when the server learns that the call is cancelled, normally on the poller, or
  // inside this function if the server knows already. If the call is never cancelled, it runs after the reply.
  void NotifyOnCancel(google::protobuf::Closure* callback) override;
  std::optional<Clock::time_point> deadline() const;
  // The caller's "HOST:PORT", and its ConnectOptions::data. They are valid until `done` has run.
  std::string_view peer_address() const { return peer_address_; }
  std::string_view peer_data() const { return peer_data_; }

 private:
  friend detail::ClientCore;
  friend detail::Session;

  static constexpr std::chrono::milliseconds kNoTimeout = std::chrono::milliseconds::min();
  static constexpr std::uint64_t kNoCall = UINT64_MAX;

  // This needs the lock.
  void set_error(const Error& error, std::int32_t application_code);

  // Every call uses this group, so a call that succeeds can do so without the lock.
  std::atomic<bool> has_failed_{false};
  std::atomic<bool> is_cancelled_{false};
  std::atomic<bool> may_have_run_{false};
  std::atomic<std::chrono::milliseconds> timeout_{kNoTimeout};
  std::atomic<std::uint64_t> call_{kNoCall};

  mutable std::mutex mutex_;  // guards the next group
  std::optional<Error> error_;
  std::int32_t application_code_ = 0;
  std::weak_ptr<detail::ClientCore> client_;  // it counts only while there is a `call_`
  std::optional<Clock::time_point> deadline_;
  google::protobuf::Closure* on_cancel_ = nullptr;

  std::string_view peer_address_;
  std::string_view peer_data_;
  Message request_attachment_;
  Message response_attachment_;
  Metadata request_metadata_;
  Metadata response_metadata_;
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
  // Set its `wire` to call a brpc server. Its `features` are the channel's own.
  ConnectOptions connect;
  // A replica that owes an answer and says nothing for this long is probed. If it is still silent after as long again,
  // it is avoided until it answers.
  std::chrono::milliseconds probe_interval{100};
};

// From 1 to 64 servers, any of which may take any call.
struct Replicas {
  std::vector<std::string> addresses;
};

// Carries any number of calls at once, on one connection to each of its servers. A call that may have run is never sent
// again. Any thread may call.
class Channel final : public google::protobuf::RpcChannel {
 public:
  // Both begin to connect, and throw Error for a bad address or option.
  //
  // This channel connects again when a call finds no connection, and the call waits for that.
  Channel(const Transport& transport, std::string address, const ChannelOptions& options = {});
  // This one connects again in the background, and a call that finds no replica up fails with Errc::unavailable. A call
  // goes to the replica with the fewest unfinished calls, and on to another if that one is overloaded or draining.
  Channel(const Transport& transport, const Replicas& replicas, const ChannelOptions& options = {});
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

  // Describes the first of the channel's open connections. The result is empty while the channel has none.
  ConnectionInfo info() const;
  // The addresses of the servers that are connected, and neither draining nor silent.
  std::vector<std::string> healthy_replicas() const;

 private:
  std::shared_ptr<detail::ClientCore> core_;
};

// The server calls its executor on the poller, with a task that the executor should run soon on some thread. The
// executor must not block or throw.
using Executor = std::function<void(std::function<void()>)>;
// Pass this as the executor to run handlers on the poller itself. This is the fastest choice, but a handler that blocks
// holds up every connection on that poller.
inline constexpr std::nullptr_t kInline = nullptr;

// An executor may call this in place of running a task, at once or later and on any thread. The task's call is refused
// with Errc::overloaded. Throws Error unless `task` is the very function that the executor was given, or a copy of it.
void shed(const std::function<void()>& task);

struct ServerOptions {
  // While a connection has this many unfinished calls, its new calls are refused with Errc::would_block.
  std::size_t max_calls = 65'536;
  // New calls are also refused while the server holds this much memory for the connection, in unfinished calls and in
  // replies that wait for the client to read. While the replies alone hold this much, no further handler begins, and a
  // reply whose handler has returned already is replaced with Errc::would_block.
  std::size_t max_bytes = std::size_t{1} << 30;
  // Its `features` are the server's own. Unless it has `on_foreign`, the server sets `takes_brpc`.
  ListenOptions listen;
  // The same two limits for all connections together. At either, new calls are refused with Errc::overloaded.
  std::size_t max_total_calls = SIZE_MAX;
  std::size_t max_total_bytes = SIZE_MAX;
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

  // Takes no more clients, tells the present ones to go elsewhere, and refuses their new calls with Errc::draining. It
  // then waits until the unfinished calls have ended and every connection has closed behind its replies. If that takes
  // longer than `timeout`, it cancels what is left and returns Errc::timed_out. Only a handler that blocks a poller can
  // keep it longer. A callback must not call this, and nor must the thread that drives the poller.
  [[nodiscard]] Error drain(std::chrono::milliseconds timeout);

  // Returns "HOST:PORT". If you asked for port 0, this has the port that the system chose.
  std::string address() const { return listener_.address(); }
  // Has an entry for each method, by name. Any thread may call, and it waits for nothing.
  std::vector<MethodStats> stats() const;

 private:
  std::shared_ptr<detail::ServerCore> core_;
  Listener listener_;
};

}  // namespace cqpoll::rpc
