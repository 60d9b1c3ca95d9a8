#pragma once

#include <boost/intrusive/set.hpp>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/dispatcher.h"
#include "transport/adapters/protobuf/envelope.h"
#include "transport/adapters/stream/fifo.h"

namespace cqpoll::detail {

// The server's side of one connection. Requests arrive on the connection's poller, and any thread may reply. The
// connection's handlers and the unfinished calls share ownership of the session.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(std::shared_ptr<Dispatcher> dispatcher, Connection connection);

  Handlers handlers();
  // Closes the connection and cancels the unfinished calls. Replies that the connection has taken are still delivered.
  // Any thread may call, more than once.
  void close();

 private:
  // One request, and the `done` that its handler is given. A call owns itself and keeps its session alive until Run()
  // or refuse() finishes it. The session then deletes the call or keeps it for another request.
  struct Call final : google::protobuf::Closure, boost::intrusive::set_base_hook<> {
    void Run() override;

    std::shared_ptr<Session> session;
    std::uint64_t id = 0;
    const Dispatcher::Method* method = nullptr;
    std::unique_ptr<google::protobuf::Message> request;
    std::unique_ptr<google::protobuf::Message> response;
    rpc::Controller controller;
    Message encoded_request;  // empty once the request has been parsed
    Envelope envelope;
    std::size_t request_bytes = 0;
    // Set while the NotifyOnCancel() callback runs. The callback may use the controller, so if the call finishes
    // meanwhile, cancel() deletes the call in place of finish(). The session's lock guards this flag.
    bool is_in_cancel_callback = false;
  };
  struct IdOf {
    using type = std::uint64_t;
    type operator()(const Call& call) const { return call.id; }
  };
  class QueuedCall;

  // These run on the poller.
  void on_message(const Connection& connection, Message&& message);
  void on_writable(const Connection& connection);
  void on_request(const Envelope& envelope, Message&& message);

  // Any thread may call these, without the lock.
  static void run_handler(Call& call);
  static void refuse(Call& call, Errc code, std::string_view reason);
  static Message reply_to(const Call& call);
  void finish(Call& call, Message&& reply);
  void cancel(std::optional<std::uint64_t> id);

  // These need the lock.
  void send(Message&& reply);
  bool try_send(Message& reply);

  const std::shared_ptr<Dispatcher> dispatcher_;
  const Dispatcher::Method* last_method_ = nullptr;  // saves a look-up when a method repeats; only the poller uses it

  std::mutex mutex_;       // guards the remaining members
  Connection connection_;  // empty after close()
  // The unfinished calls. The client chooses the ids, so they may repeat.
  boost::intrusive::multiset<Call, boost::intrusive::key_of_value<IdOf>> calls_;
  std::vector<std::unique_ptr<Call>> spare_calls_;
  Fifo<Message> unsent_;        // the replies that wait for room in the send queue
  std::size_t held_bytes_ = 0;  // the size of the unsent replies and of the unfinished calls' requests
};

}  // namespace cqpoll::detail
