#include "mock_verbs/verbs/call.h"

#include <cstring>
#include <thread>

#include "mock_verbs/fabric/mischief.h"
#include "mock_verbs/verbs/registry.h"

namespace cqpoll::mock::verbs {
namespace {

// A refused create or query may be a program finding out what the device can do. These refusals never are.
bool is_misuse(Verb verb, int error) {
  const bool posts = verb == Verb::post_send || verb == Verb::post_recv || verb == Verb::post_srq_recv;
  return error == EBUSY || (error == EINVAL && (posts || verb == Verb::modify_qp)) || (error == ENOMEM && posts);
}

}  // namespace

Call::Call(Verb verb, std::shared_ptr<Fabric> fabric, std::string subject)
    : verb_(verb),
      fabric_(fabric && fabric->settings().watched ? std::move(fabric) : nullptr),
      subject_(std::move(subject)) {}

Call::Call(Verb verb, ibv_context* context, const Tracked& subject) : verb_(verb) {
  if (!own(context).watched) return;
  fabric_ = own(context->device).fabric.lock();
  tracked_ = &subject;
  subject_ = subject.name;
}

void Call::admit() {
  if (tracked_ != nullptr && tracked_->destroyed.load())
    refuse_as_misuse("it has been destroyed, or its device closed");
  if (!fabric_) return;
  if (provider_has_exited())
    refuse_as_misuse("the provider's exit handler has shut it down; stop using it before then");
  fabric_->instruments().calls[static_cast<std::size_t>(verb_)].fetch_add(1);
  const Mischief mischief = mischief_for_call(*fabric_, verb_);
  std::this_thread::sleep_for(mischief.delay);
  is_explained_ = mischief.error != 0;
  if (is_explained_) refuse(mischief.error, "a fault was injected");
}

void Call::require_alive(const Tracked& argument) {
  if (argument.destroyed.load()) refuse_as_misuse(argument.name + " has been destroyed");
}

void Call::refuse_as_misuse(const std::string& rule) {
  report_misuse(rule);
  is_explained_ = true;
  refuse(EINVAL, rule);
}

void Call::report_misuse(const std::string& rule) const {
  if (fabric_) fabric_->instruments().report_misuse(std::string(name_of(verb_)) + " on " + subject_ + ": " + rule);
}

int Call::conclude(int error, const char* why) const {
  if (error != 0 && !is_explained_ && is_misuse(verb_, error)) report_misuse(why);
  if (is_traced() && (error != 0 || !quiet_)) {
    const char* error_name = ::strerrorname_np(error);
    const std::string outcome =
        error == 0 ? "" : std::string(" fails with ") + (error_name ? error_name : "?") + ": " + why;
    fabric_->instruments().trace(std::string(name_of(verb_)) + " on " + subject_ + details_ + outcome);
  }
  return error != 0 ? errno = error : 0;
}

std::unique_lock<std::mutex> take_control(Opened& opened) {
  require(!opened.node().is_inherited(), EIO, "the device was opened before a fork; open it again in the child");
  require(!opened.engine->is_removed(), EIO, "the device has been removed; all that is left to do is to close it");
  return std::unique_lock(opened.node().control());
}

void await_acknowledgements(const Call& call, EventQueue& events, void* subject) {
  events.withdraw(subject);
  while (const unsigned owed = events.wait_for_acknowledgement(subject, std::chrono::seconds(2))) {
    if (!call.is_strict()) continue;
    return call.report_misuse(std::to_string(owed) +
                              " of its events were read and never acknowledged, so this call would block for ever");
  }
}

}  // namespace cqpoll::mock::verbs
