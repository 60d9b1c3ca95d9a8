#include "service.h"

#include <deque>
#include <utility>

namespace tutorial {

// The state of one connection. Only the connection's poller changes it, so it needs no lock.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(cqpoll::Connection connection, std::size_t max_pending)
      : connection_(std::move(connection)), max_pending_(max_pending) {}

  // On the poller.
  void on_request(cqpoll::Message request, WorkerPool& workers, const Compute& compute);
  void send_replies();

  // On any thread.
  void begin_stop();
  void abort() const { connection_.abort(); }

 private:
  struct Call {
    cqpoll::Message request;
    cqpoll::Message reply;  // written by a worker; the poller reads it only after is_done is set
    bool is_done = false;
  };

  void run_on_worker(const std::shared_ptr<Call>& call, const Compute& compute);

  const cqpoll::Connection connection_;
  const std::size_t max_pending_;
  std::deque<std::shared_ptr<Call>> pending_;  // in request order; a call leaves when send() takes its reply
  bool is_stopping_ = false;
};

void Session::on_request(cqpoll::Message request, WorkerPool& workers, const Compute& compute) {
  if (is_stopping_) return;
  const auto call = std::make_shared<Call>();
  call->request = std::move(request);
  pending_.push_back(call);
  if (pending_.size() >= max_pending_) connection_.pause();
  workers.submit([self = shared_from_this(), call, &compute] { self->run_on_worker(call, compute); });
}

void Session::run_on_worker(const std::shared_ptr<Call>& call, const Compute& compute) {
  if (!connection_.is_open()) return;  // the reply could not be sent, so skip the work
  call->reply = cqpoll::Message(compute(call->request.to_string()));
  // post() fails only if the poller is stopping, which also ends the connection.
  connection_.poller().post([self = shared_from_this(), call] {
    call->is_done = true;
    self->send_replies();
  });
}

void Session::send_replies() {
  while (!pending_.empty() && pending_.front()->is_done) {
    const std::error_code refusal = connection_.send(std::move(pending_.front()->reply));
    if (refusal == cqpoll::Errc::would_block) break;  // the reply is intact, and on_writable will try again
    if (refusal == cqpoll::Errc::message_too_large) connection_.abort();  // never skip a reply silently
    pending_.pop_front();
  }
  if (is_stopping_) {
    if (pending_.empty()) connection_.close();
  } else if (pending_.size() <= max_pending_ / 2) {
    connection_.resume();
  }
}

void Session::begin_stop() {
  connection_.poller().post([self = shared_from_this()] {
    self->is_stopping_ = true;
    self->connection_.pause();
    self->send_replies();  // closes the connection now if no request is pending
  });
}

Service::Service(const cqpoll::Transport& transport, std::string_view address, Compute compute,
                 const ServiceOptions& options)
    : compute_(std::move(compute)),
      options_(options),
      workers_(options.workers),
      listener_(transport.listen(address, [this](cqpoll::Connection& connection) { return on_accept(connection); })) {}

Service::~Service() { stop(std::chrono::milliseconds(0)); }

cqpoll::Handlers Service::on_accept(cqpoll::Connection& connection) {
  const auto session = std::make_shared<Session>(connection, options_.max_pending);
  cqpoll::Handlers handlers;
  handlers.on_message = [this, session](cqpoll::Connection&, cqpoll::Message request) {
    session->on_request(std::move(request), workers_, compute_);
  };
  handlers.on_writable = [session](cqpoll::Connection&) { session->send_replies(); };
  handlers.on_close = [this, session](cqpoll::Connection&, const cqpoll::Error&) { on_close(session); };

  const std::lock_guard lock(mutex_);
  sessions_.insert(session);
  return handlers;
}

void Service::on_close(const std::shared_ptr<Session>& session) {
  const std::lock_guard lock(mutex_);
  sessions_.erase(session);
  session_closed_.notify_all();  // under the lock, because stop() may return and the Service be destroyed
}

void Service::begin_stop() {
  listener_.close();  // waits for a running on_accept(), so the lock must not be held yet
  const std::lock_guard lock(mutex_);
  for (const auto& session : sessions_) session->begin_stop();
}

bool Service::stop(std::chrono::milliseconds grace) {
  begin_stop();
  std::unique_lock lock(mutex_);
  const auto all_closed = [this] { return sessions_.empty(); };
  if (session_closed_.wait_for(lock, grace, all_closed)) return true;
  for (const auto& session : sessions_) session->abort();
  session_closed_.wait(lock, all_closed);
  return false;
}

}  // namespace tutorial
