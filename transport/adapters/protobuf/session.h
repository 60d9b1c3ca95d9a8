#pragma once

#include <boost/intrusive/set.hpp>

#include "transport/adapters/protobuf/envelope.h"
#include "transport/adapters/protobuf/server_core.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// A server's side of one connection. Requests come on its poller, and replies from any thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(std::shared_ptr<ServerCore> server, Connection connection);

  Handlers handlers();
  // Cancels its calls. Replies that were sent are still delivered.
  void close();

 private:
  // It owns itself, and keeps the session, until it is Run(). Then it is kept for another request.
  struct Call final : google::protobuf::Closure, boost::intrusive::set_base_hook<> {
    void Run() override;

    std::shared_ptr<Session> session;
    std::uint64_t id = 0;
    const ServerCore::Method* method = nullptr;
    std::unique_ptr<google::protobuf::Message> request;
    std::unique_ptr<google::protobuf::Message> response;
    rpc::Controller controller;
    Message arrived;
    Envelope envelope;
    std::size_t request_bytes = 0;
    bool is_being_told = false;  // under the lock: while its NotifyOnCancel() callback runs, it stays
  };
  struct IdOf {
    using type = std::uint64_t;
    type operator()(const Call& call) const { return call.id; }
  };
  class Ticket;

  void on_message(const Connection& connection, Message&& message);
  void on_writable(const Connection& connection);
  void begin(const Envelope& envelope, Message&& message);
  static void serve(Call& call);
  void cancel(std::optional<std::uint64_t> id);
  static Message reply_to(const Call& call);
  void finish(Call& call, Message&& reply);
  static void refuse(Call& call, Errc code, std::string_view reason);
  // With the lock.
  void send(Message&& reply);

  const std::shared_ptr<ServerCore> server_;
  const ServerCore::Method* last_method_ = nullptr;  // the poller's

  std::mutex mutex_;
  Connection connection_;  // until it has closed
  boost::intrusive::multiset<Call, boost::intrusive::key_of_value<IdOf>> calls_;
  std::vector<std::unique_ptr<Call>> spare_calls_;
  Ring<Message> unsent_;
  std::size_t bytes_ = 0;  // of those, and of the calls' requests
};

}  // namespace cqpoll::detail
