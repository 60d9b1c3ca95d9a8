#include "transport/adapters/asio/drive.h"

#include <fcntl.h>
#include <poll.h>

#include <boost/asio/defer.hpp>
#include <boost/asio/post.hpp>
#include <thread>

#include "cqpoll/asio.h"
#include "transport/adapters/asio/service.h"

namespace cqpoll::detail {

namespace {

// About a microsecond, for which the context's other handlers wait.
constexpr int kPollsInATurn = 64;

PollerOptions on_any_thread(PollerOptions options) {
  options.changes_threads = true;
  return options;
}

}  // namespace

Drive::Drive(boost::asio::io_context& context, const PollerGroupOptions& options)
    : executor_(context.get_executor()),
      options_(options),
      poller_(std::in_place, on_any_thread(options.poller)),
      handle_(poller_->handle()) {
  // A context with no descriptor and no timer makes no system call between its handlers.
  if (!options.poller.use_polling) descriptor_.emplace(context, ::fcntl(poller_->descriptor(), F_DUPFD_CLOEXEC, 0));
}

void Drive::start() {
  boost::asio::use_service<Service>(static_cast<boost::asio::execution_context&>(executor_.context()))
      .set_drive(shared_from_this());
  post_turn(shared_from_this());
}

void Drive::stop() noexcept {
  boost::asio::use_service<Service>(static_cast<boost::asio::execution_context&>(executor_.context())).linger();
  while (!try_take()) std::this_thread::yield();
  descriptor_.reset();
  is_asleep_ = false;
  poller_.reset();
  let_go();
}

bool Drive::run_now(Task& task) {
  if (!try_take()) return false;
  const bool has_run = poller_ && poller_->run_now(task);
  wake();
  let_go();
  return has_run;
}

void Drive::poll_for(int milliseconds) {
  if (!try_take()) return std::this_thread::yield();
  if (poller_ && poller_->poll_once() == 0 && milliseconds != 0) {
    if (pollfd readable{poller_->descriptor(), POLLIN, 0}; has_spun_enough() && poller_->prepare_to_sleep())
      ::poll(&readable, 1, milliseconds);
    if (options_.yield) std::this_thread::yield();
  } else {
    idle_since_.reset();
  }
  wake();
  let_go();
}

bool Drive::can_complete(const AsyncOperation& operation) const {
  return handle_.is_current() && is_in_turn_ && !ended_ && operation.context_work &&
         operation.context_work->get_executor() == executor_;
}

void Drive::post_turn(std::shared_ptr<Drive> self) {
  // As a continuation, so that it wakes no other thread for nothing.
  boost::asio::defer(executor_, [this, self = std::move(self)]() mutable { take_turn(std::move(self)); });
}

void Drive::take_turn(std::shared_ptr<Drive> self) {
  if (!try_take()) return post_turn(std::move(self));
  if (!poller_ || handle_.state() == RunState::stopped) return let_go();
  const bool is_hurried = is_hurried_.load() && is_hurried_.exchange(false);
  if (was_idle_ && !is_hurried) {
    // This stops the context if the turn is its only work.
    executor_.on_work_finished();
    executor_.on_work_started();
  }

  is_asleep_ = false;
  is_in_turn_ = true;
  std::size_t work = 0;
  for (int left = is_hurried ? 1 : kPollsInATurn; left > 0 && work == 0; --left) work = poller_->poll_once();
  was_idle_ = work == 0;
  if (!was_idle_ || is_hurried) idle_since_.reset();
  const bool may_sleep = was_idle_ && !is_hurried && has_spun_enough() && poller_->prepare_to_sleep();
  is_in_turn_ = false;

  OperationPtr ended = std::move(ended_);
  const bool yields = options_.yield && was_idle_;
  if (may_sleep) {
    sleep(self);
    let_go();
  } else if (let_go(); ended) {
    // Where another thread can find it, as the handler may block.
    boost::asio::post(executor_, [this, self = std::move(self)]() mutable { take_turn(std::move(self)); });
  } else {
    post_turn(std::move(self));
  }
  if (ended) return ended.release()->complete();
  if (yields) std::this_thread::yield();
}

bool Drive::has_spun_enough() {
  if (options_.poller.use_polling) return false;
  const Clock::time_point now = Clock::now();
  if (!idle_since_) idle_since_ = now;
  return now - *idle_since_ >= options_.spin_for;
}

// The wait is taken off the context's count of work for as long as it lasts.
void Drive::sleep(std::shared_ptr<Drive> self) {
  is_asleep_ = true;
  was_idle_ = false;
  descriptor_->async_wait(boost::asio::posix::descriptor_base::wait_read,
                          [this, self = std::move(self)](const boost::system::error_code&) mutable {
                            executor_.on_work_started();
                            take_turn(std::move(self));
                          });
  executor_.on_work_finished();
}

void Drive::wake() {
  hurry();
  if (boost::system::error_code ignored; std::exchange(is_asleep_, false)) descriptor_->cancel(ignored);
}

}  // namespace cqpoll::detail

namespace cqpoll::asio {

Driver::Driver(boost::asio::io_context& context, const PollerGroupOptions& options)
    : drive_(std::make_shared<detail::Drive>(context, options)) {
  drive_->start();
}

Driver::~Driver() { drive_->stop(); }

PollerHandle Driver::poller() const { return drive_->handle(); }

}  // namespace cqpoll::asio
