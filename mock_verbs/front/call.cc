#include "mock_verbs/front/call.h"

#include <unistd.h>

#include <cstring>
#include <thread>

#include "mock_verbs/fabric/mischief.h"

namespace cqpoll::mock {
namespace {

// A refused create or query may be a program finding out what the device can do. These refusals never are.
bool is_misuse(Verb verb, int error) {
  const bool posts = verb == Verb::post_send || verb == Verb::post_recv || verb == Verb::post_srq_recv;
  return error == EBUSY || (error == EINVAL && (posts || verb == Verb::modify_qp)) || (error == ENOMEM && posts);
}

}  // namespace

Call::Call(Verb verb, Dialect dialect, std::shared_ptr<Fabric> fabric, std::string subject)
    : verb_(verb),
      dialect_(dialect),
      fabric_(fabric && fabric->settings().watched ? std::move(fabric) : nullptr),
      subject_(std::move(subject)) {}

Call::Call(Verb verb, const Tracked& subject) : verb_(verb), dialect_(subject.home->dialect) {
  if (!subject.home->watched) return;
  fabric_ = subject.home->fabric.lock();
  tracked_ = &subject;
  subject_ = subject.name;
}

void Call::admit() {
  if (tracked_ != nullptr && tracked_->destroyed.load()) {
    refuse_as_misuse(EINVAL, "it has been destroyed, or its device closed");
  }
  if (!fabric_) return;
  if (provider_has_exited()) {
    refuse_as_misuse(EINVAL, "the provider's exit handler has shut it down; stop using it before then");
  }
  fabric_->instruments().calls[static_cast<std::size_t>(verb_)].fetch_add(1);
  const Mischief mischief = mischief_for_call(*fabric_, verb_);
  std::this_thread::sleep_for(mischief.delay);
  is_explained_ = mischief.error != 0;
  if (is_explained_) refuse(mischief.error, "a fault was injected");
}

void Call::require_alive(const Tracked& argument) {
  if (argument.destroyed.load()) refuse_as_misuse(EINVAL, argument.name + " has been destroyed");
}

void Call::refuse_as_misuse(int error, const std::string& rule) {
  report_misuse(rule);
  is_explained_ = true;
  refuse(error, rule);
}

void Call::report_misuse(const std::string& rule) const {
  if (fabric_) fabric_->instruments().report_misuse(name_of(verb_, dialect_) + " on " + subject_ + ": " + rule);
}

int Call::conclude(int error, const char* why) const {
  if (error != 0 && !is_explained_ && is_misuse(verb_, error)) report_misuse(why);
  if (is_traced() && (error != 0 || !quiet_)) {
    const char* error_name = ::strerrorname_np(error);
    const std::string outcome =
        error == 0 ? "" : std::string(" fails with ") + (error_name ? error_name : "?") + ": " + why;
    fabric_->instruments().trace(name_of(verb_, dialect_) + " on " + subject_ + details_ + outcome);
  }
  if (error != 0) errno = error;
  return error;
}

std::unique_lock<std::mutex> take_control_to_destroy(OpenDevice& opened) {
  require(!opened.node().is_inherited(), EIO, "the device was opened before a fork; open it again in the child");
  return std::unique_lock(opened.node().control());
}

std::unique_lock<std::mutex> take_control(OpenDevice& opened) {
  std::unique_lock lock = take_control_to_destroy(opened);
  require(!opened.engine->is_removed(), EIO, "the device has been removed; all that is left to do is to close it");
  return lock;
}

void call_arm_hook(OpenDevice& opened, void* queue) {
  const Instruments& instruments = opened.node().fabric().instruments();
  if (instruments.hook != nullptr && instruments.hook_pid == ::getpid()) {
    instruments.hook(instruments.hook_argument, queue);
  }
}

void await_acknowledgements(const Call& call, EventQueue& events, void* subject) {
  events.withdraw(subject);
  for (;;) {
    const unsigned owed = events.wait_for_acknowledgement(subject, std::chrono::seconds(2));
    if (owed == 0) return;
    if (!call.is_strict()) continue;
    call.report_misuse(std::to_string(owed) +
                       " of its events were read and never acknowledged, so this call would block for ever");
    return;
  }
}

}  // namespace cqpoll::mock
