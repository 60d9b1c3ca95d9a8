#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <boost/intrusive/slist.hpp>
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
#include "transport/adapters/protobuf/reply_queue.h"

namespace cqpoll::detail {

// The server's side of one connection. Requests arrive on the connection's poller, and any thread may reply. The
// connection's handlers and the unfinished calls share ownership of the session.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(std::shared_ptr<Dispatcher> dispatcher, Connection connection);

  Handlers handlers();
  // Any thread may call these two, more than once.
  void cancel_all() noexcept { cancel(std::nullopt); }
  // Closes the connection and cancels the unfinished calls. The replies that have been made are still delivered.
  void close() noexcept;

 private:
  // One request, and the `done` that its handler is given. A call owns itself and keeps its session alive until Run()
  // or refuse() finishes it. The session then deletes the call or keeps it for another request.
  struct Call final : google::protobuf::Closure,
                      boost::intrusive::set_base_hook<>,
                      boost::intrusive::list_base_hook<>,
                      boost::intrusive::slist_base_hook<> {
    void Run() override;

    std::shared_ptr<Session> session;
    std::uint64_t id = 0;
    const Dispatcher::Method* method = nullptr;
    std::unique_ptr<google::protobuf::Message> request;
    std::unique_ptr<google::protobuf::Message> response;
    rpc::Controller controller;
    Message encoded_request;  // empty once the request has been parsed
    Envelope envelope;
    std::size_t request_bytes = 0;  // the memory that the call held when it arrived
    // The NotifyOnCancel() callback, from when cancel() takes it until it has returned. The callback may use the
    // controller, so if the call finishes meanwhile, cancel() deletes the call in place of finish(). The session's lock
    // guards this member.
    google::protobuf::Closure* running_on_cancel = nullptr;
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

  void execute(Call& call);
  void execute_next_deferred();

  // Any thread may call these, without the lock.
  static void run_handler(Call& call);
  static void refuse(Call& call, Errc code, std::string_view reason) noexcept;
  static Message reply_to(const Call& call);
  template <class MakeReply>
  void finish(Call& call, const MakeReply& make_reply) noexcept;
  bool defer_if_full(Call& call);
  void resume_deferred() noexcept;
  void cancel(std::optional<std::uint64_t> id) noexcept;

  // This needs the lock.
  bool has_too_many_replies() const { return replies_.bytes() >= dispatcher_->max_bytes; }

  const std::shared_ptr<Dispatcher> dispatcher_;
  const Dispatcher::Method* last_method_ = nullptr;  // saves a look-up when a method repeats; only the poller uses it

  std::mutex mutex_;  // guards the remaining members
  ReplyQueue replies_;
  // The unfinished calls. The client chooses the ids, so they may repeat.
  boost::intrusive::multiset<Call, boost::intrusive::key_of_value<IdOf>> calls_;
  boost::intrusive::list<Call> deferred_;  // their handlers wait until the client has read some replies
  std::vector<std::unique_ptr<Call>> spare_calls_;
  std::size_t request_bytes_ = 0;  // of the unfinished calls
};

}  // namespace cqpoll::detail
