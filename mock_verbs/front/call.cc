#include "mock_verbs/front/call.h"

#include <unistd.h>

#include <cstring>
#include <thread>

#include "mock_verbs/fabric/fault_injection.h"

namespace cqpoll::mock {
namespace {

// Returns whether a failure is always the program's mistake. Other failures, such as a refused create or query, may
// just be a program probing what the device can do.
bool is_misuse(Verb verb, int error) {
  const bool posts = verb == Verb::post_send || verb == Verb::post_recv || verb == Verb::post_srq_recv;
  return error == EBUSY || (error == EINVAL && (posts || verb == Verb::modify_qp)) || (error == ENOMEM && posts);
}

}  // namespace

Call::Call(Verb verb, Api api, std::shared_ptr<Fabric> fabric, std::string subject)
    : verb_(verb),
      api_(api),
      fabric_(fabric && fabric->settings().instrumented ? std::move(fabric) : nullptr),
      subject_(std::move(subject)) {}

Call::Call(Verb verb, const Tracked& subject) : verb_(verb), api_(subject.open_device->api) {
  if (!subject.open_device->instrumented) return;
  fabric_ = subject.open_device->fabric.lock();
  tracked_ = &subject;
  subject_ = subject.name;
}

void Call::check_and_inject() {
  if (tracked_ != nullptr && tracked_->destroyed.load()) {
    refuse_as_misuse(EINVAL, "it has been destroyed, or its device closed");
  }
  if (!fabric_) return;
  if (provider_has_exited()) {
    refuse_as_misuse(EINVAL, "the provider's exit handler has shut it down; stop using it before then");
  }
  fabric_->launch_state().calls[static_cast<std::size_t>(verb_)].fetch_add(1);
  const InjectedFault injected = inject_into_call(*fabric_, verb_);
  std::this_thread::sleep_for(injected.delay);
  is_explained_ = injected.error != 0;
  if (is_explained_) refuse(injected.error, "a fault was injected");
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
  if (fabric_) fabric_->launch_state().report_misuse(name_of(verb_, api_) + " on " + subject_ + ": " + rule);
}

int Call::finish(int error, const char* why) const {
  if (error != 0 && !is_explained_ && is_misuse(verb_, error)) report_misuse(why);
  if (is_traced() && (error != 0 || !quiet_)) {
    const char* error_name = ::strerrorname_np(error);
    const std::string outcome =
        error == 0 ? "" : std::string(" fails with ") + (error_name ? error_name : "?") + ": " + why;
    fabric_->launch_state().trace(name_of(verb_, api_) + " on " + subject_ + details_ + outcome);
  }
  if (error != 0) errno = error;
  return error;
}

std::unique_lock<std::mutex> lock_control_to_destroy(OpenDevice& opened) {
  require(!opened.node().is_inherited(), EIO, "the device was opened before a fork; open it again in the child");
  return std::unique_lock(opened.node().control_mutex());
}

std::unique_lock<std::mutex> lock_control(OpenDevice& opened) {
  std::unique_lock lock = lock_control_to_destroy(opened);
  require(!opened.engine->is_removed(), EIO, "the device has been removed; all that is left to do is to close it");
  return lock;
}

void call_arm_hook(OpenDevice& opened, void* queue) {
  const LaunchState& launch_state = opened.node().fabric().launch_state();
  if (launch_state.hook != nullptr && launch_state.hook_pid == ::getpid()) {
    launch_state.hook(launch_state.hook_argument, queue);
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
