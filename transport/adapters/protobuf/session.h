#pragma once

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>
#include <boost/intrusive/slist.hpp>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cqpoll/protobuf.h"
#include "transport/adapters/protobuf/codec.h"
#include "transport/adapters/protobuf/dispatcher.h"
#include "transport/adapters/protobuf/reply_queue.h"

namespace cqpoll::detail {

// The server's side of one connection. Requests arrive on the connection's poller, and any thread may reply. The
// session owns itself until its connection has ended and its calls have finished.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using Clock = std::chrono::steady_clock;
  // How long a draining server waits for what may be on its way from a client that it could not tell.
  static constexpr std::chrono::milliseconds kDrainGrace{100};

  // What a drain is still waiting for.
  struct Remaining {
    std::size_t calls = 0;
    std::size_t connections = 0;
  };

  // The connection must be open.
  Session(std::shared_ptr<Dispatcher> dispatcher, const Connection& connection);

  Handlers handlers();

  // Any thread may call this group, more than once.
  void cancel_all() noexcept { cancel(std::nullopt); }
  // Tells the client to leave, or closes behind the last reply if the client cannot be told. Adds to `remaining`.
  void advance_drain(Clock::time_point now, Remaining& remaining) noexcept;
  // Closes the connection and cancels the unfinished calls. The replies that have been made are still delivered.
  void close() noexcept;
  // See rpc::shed().
  static void shed(const std::function<void()>& task);

 private:
  // One request, and the `done` that its handler is given. A call owns itself until Run() or refuse() finishes it. The
  // session then deletes the call or keeps it for another request.
  struct Call final : google::protobuf::Closure,
                      boost::intrusive::set_base_hook<>,
                      boost::intrusive::list_base_hook<>,
                      boost::intrusive::slist_base_hook<> {
    void Run() override;

    Session* session = nullptr;
    std::uint64_t id = 0;
    MethodTable::Method* method = nullptr;
    std::unique_ptr<google::protobuf::Message> request;
    std::unique_ptr<google::protobuf::Message> response;
    rpc::Controller controller;
    Message encoded_request;  // empty once the request has been parsed
    BodyRange body;
    Clock::time_point arrival;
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
  // A reply or a failure that is ready to be sent.
  struct Answer {
    Message message;
    Status status = Status::ok;
    RpcStream stream = RpcStream::ordinary;
  };
  enum class Drain : std::uint8_t { not_begun, client_was_told, client_cannot_be_told };
  class QueuedCall;
  struct ExecutorTask;

  Session(std::shared_ptr<Dispatcher> dispatcher, const Connection& connection, ConnectionInfo info);

  // session.cc: the connection, and which calls are taken. All but the last run on the poller.
  void on_message(const Connection& connection, Message&& message);
  void on_writable(const Connection& connection);
  void on_release() noexcept;
  bool add_method_number(const Header& header);
  bool find_method(Header& header);
  void on_request(Header& header, Message&& message);
  Call& add_call(Header& header, Message& message);
  std::optional<Failure> try_admit(const Header& header);
  void cancel(std::optional<std::uint64_t> id) noexcept;

  // session_executor.cc: how calls wait for their handlers. The first two run on the poller.
  void execute(Call& call);
  void execute_next_deferred();
  bool defer_if_full(Call& call);
  void resume_deferred() noexcept;

  // session_calls.cc: how a call runs and ends. Any thread may call these, without the lock.
  static void run_handler(Call& call);
  static void refuse(Call& call, const Failure& refusal) noexcept;
  Answer answer_for(const Call& call, const Failure& failure) const;
  Answer answer_of_handler(Call& call) const;
  template <class MakeAnswer>
  void finish(Call& call, const MakeAnswer& make_answer) noexcept;

  // These need the lock.
  const Failure* why_not_sent(const Call& call, const Answer& answer) const;
  bool has_too_many_replies() const { return replies_.bytes() >= dispatcher_->max_bytes; }

  static constexpr Failure kStopping{Status::stopping, "the server is stopping"};
  static constexpr Failure kOutOfMemory{Status::out_of_memory, "the server is out of memory"};
  // A protobuf keeps its memory when it is cleared, so a session keeps only a few calls for reuse, and only small
  // calls.
  static constexpr std::size_t kMaxSpareCalls = 16;
  static constexpr std::size_t kMaxSpareCallBytes = 16 * 1024;

  const std::shared_ptr<Dispatcher> dispatcher_;
  const Codec& codec_;
  const std::size_t max_message_size_;
  const std::string peer_address_;
  const std::string peer_data_;
  // Only the poller uses these three.
  std::vector<std::pair<std::string, MethodTable::Method*>> numbered_methods_;  // see MethodNumbers
  MethodTable::Method* last_method_ = nullptr;                                  // saves a look-up when a method repeats
  std::string text_storage_;

  std::mutex mutex_;  // guards the remaining members
  std::shared_ptr<Session> self_;
  bool has_ended_ = false;  // the connection has, so no further call will come
  ReplyQueue replies_;
  // The unfinished calls. The client chooses the ids, so they may repeat.
  boost::intrusive::multiset<Call, boost::intrusive::key_of_value<IdOf>> calls_;
  boost::intrusive::list<Call> deferred_;  // their handlers wait until the client has read some replies
  std::vector<std::unique_ptr<Call>> spare_calls_;
  std::size_t request_bytes_ = 0;  // of the unfinished calls
  Drain drain_ = Drain::not_begun;
  Clock::time_point last_busy_;  // during a drain: when the session was last seen with a call or a waiting reply
};

}  // namespace cqpoll::detail
