#pragma once

#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <type_traits>

#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock {

// Wraps one library call, so that the call is counted, checked for misuse, exposed to faults and traced. If the launch
// is not instrumented, a Call only turns exceptions into error numbers. A Call lives on the stack of the calling
// thread.
class Call {
 public:
  Call(Verb verb, Api api, std::shared_ptr<Fabric> fabric, std::string subject);
  Call(Verb verb, const Tracked& subject);

  // Runs `body`, unless a misuse or an injected fault fails the call first. Returns 0, or an error number that is also
  // left in errno. No exception escapes, except the unwinding of a cancelled thread.
  template <class Body>
  int run(Body body) {
    try {
      check_and_inject();
      body();
      return finish();
    } catch (const std::system_error& refusal) {
      return finish(refusal.code().value(), refusal.what());
    } catch (const std::bad_alloc&) {
      return finish(ENOMEM, "the process is out of memory");
    }
  }

  bool is_traced() const { return fabric_ && fabric_->settings().trace; }
  bool is_strict() const { return fabric_ && fabric_->settings().strict; }
  // Adds a detail to the call's line in the trace.
  void note(const std::string& detail) { details_ += " " + detail; }
  void leave_out_of_trace() { quiet_ = true; }

  void report_misuse(const std::string& rule) const;
  // These three functions report a misuse and throw. A plain refuse() is different: it is not reported, because the
  // program may just be probing what the device can do.
  [[noreturn]] void refuse_as_misuse(int error, const std::string& rule);
  void require_or_misuse(bool holds, int error, const char* rule) {
    if (!holds) refuse_as_misuse(error, rule);
  }
  void require_alive(const Tracked& argument);

 private:
  void check_and_inject();
  int finish(int error = 0, const char* why = nullptr) const;

  const Verb verb_{};
  const Api api_{};
  std::shared_ptr<Fabric> fabric_;  // This is null if the launch is not instrumented.
  const Tracked* tracked_ = nullptr;
  std::string subject_;
  std::string details_;
  bool quiet_ = false;
  bool is_explained_ = false;  // The failure is an injected fault, or a misuse that has already been reported.
};

inline void require(bool holds, int error, const char* rule) {
  if (!holds) refuse(error, rule);
}

// Both functions take the node's control lock, and throw if the context was opened by a parent process. lock_control()
// also throws if the device has been removed.
std::unique_lock<std::mutex> lock_control(OpenDevice& opened);
std::unique_lock<std::mutex> lock_control_to_destroy(OpenDevice& opened);

// Runs a control-path call: `body(context)` runs with the control lock held. `Opened` is the front end's context type.
// Returns 0 or an error number.
template <class Opened, class Body>
int control(Call& call, const Tracked& subject, Body body) noexcept {
  return call.run([&] {
    const auto lock = lock_control(*subject.open_device);
    body(static_cast<Opened&>(*subject.open_device));
  });
}

// Like control(), for a call that creates an object. Returns the result of `body(context, call)`, or null on failure.
template <class Opened, class Body>
auto create(Verb verb, const Tracked& subject, Body body) noexcept {
  std::invoke_result_t<Body, Opened&, Call&> made = nullptr;
  Call call(verb, subject);
  control<Opened>(call, subject, [&](Opened& opened) {
    made = body(opened, call);
    call.note("makes " + made->name);
  });
  return made;
}

// Blocks, as the real libraries' destroy calls do, until the program has acknowledged every event that it has read
// about `subject`. Strict mode reports a long wait as a misuse, and returns. Call this without the control lock.
void await_acknowledgements(const Call& call, EventQueue& events, void* subject);

// Runs the hook that TestFabric::before_arm() has set, if there is a hook.
void call_arm_hook(OpenDevice& opened, void* queue);

}  // namespace cqpoll::mock
