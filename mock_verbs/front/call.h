#pragma once

#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <type_traits>

#include "mock_verbs/front/tracked.h"

namespace cqpoll::mock {

// One call on its way past the instruments: it is counted, checked for misuse, exposed to faults, and traced.
// On a fabric that nobody watches it does nothing.
class Call {
 public:
  Call(Verb verb, Api api, std::shared_ptr<Fabric> fabric, std::string subject);
  Call(Verb verb, const Tracked& subject);

  // Runs `body` unless the call is to be refused, and lets out no exception but a thread's cancellation. Returns 0, or
  // the error, which is also left in errno.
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
  // What the trace is to say of the call, beside its name.
  void note(const std::string& detail) { details_ += " " + detail; }
  void leave_out_of_trace() { quiet_ = true; }

  void report_misuse(const std::string& rule) const;
  // All three throw. Unlike a plain refusal, which may be a program finding out what the device can do, it is a misuse.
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
  std::shared_ptr<Fabric> fabric_;  // null if nobody watches
  const Tracked* tracked_ = nullptr;
  std::string subject_;
  std::string details_;
  bool quiet_ = false;
  bool is_explained_ = false;  // its failure is a fault, or a misuse that has been reported
};

inline void require(bool holds, int error, const char* rule) {
  if (!holds) refuse(error, rule);
}

// Both throw if the context is a parent process's; the first also if its device has been removed.
std::unique_lock<std::mutex> lock_control(OpenDevice& opened);
std::unique_lock<std::mutex> lock_control_to_destroy(OpenDevice& opened);

// A call on the control path: `body(context)` runs with the control lock held. `Opened` is the front end's context.
template <class Opened, class Body>
int control(Call& call, const Tracked& subject, Body body) noexcept {
  return call.run([&] {
    const auto lock = lock_control(*subject.open_device);
    body(static_cast<Opened&>(*subject.open_device));
  });
}

// The same for a call that returns an object, or null: `body(context, call)`.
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

// A step of a destroy, taken without the control lock: like the real libraries, it blocks until every event that the
// program has read about `subject` is acknowledged. Strict mode reports a long wait, and goes on.
void await_acknowledgements(const Call& call, EventQueue& events, void* subject);

// Runs what TestFabric::before_arm() has set.
void call_arm_hook(OpenDevice& opened, void* queue);

}  // namespace cqpoll::mock
