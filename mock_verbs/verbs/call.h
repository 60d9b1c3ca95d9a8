#pragma once

#include <cerrno>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <type_traits>

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {

inline ibv_context* context_of(ibv_context* context) { return context; }
inline ibv_context* context_of(auto* handle) { return handle->context; }

// One call on its way past the instruments: it is counted, checked for misuse, exposed to faults, and traced.
// On a fabric that nobody watches it does nothing.
class Call {
 public:
  Call(Verb verb, std::shared_ptr<Fabric> fabric, std::string subject);
  template <class Handle>
  Call(Verb verb, Handle* handle) : Call(verb, context_of(handle), own(handle)) {}

  // Runs `body` unless the call is to be refused, and lets no exception out. Returns 0, or the error, which is also
  // left in errno.
  template <class Body>
  int run(Body body) noexcept {
    try {
      admit();
      body();
      return conclude();
    } catch (const std::system_error& refusal) {
      return conclude(refusal.code().value(), refusal.what());
    } catch (const std::bad_alloc&) {
      return conclude(ENOMEM, "the process is out of memory");
    }
  }

  bool is_traced() const { return fabric_ && fabric_->settings().trace; }
  bool is_strict() const { return fabric_ && fabric_->settings().strict; }
  // What the trace is to say of the call, beside its name.
  void note(const std::string& detail) { details_ += " " + detail; }
  void leave_out_of_trace() { quiet_ = true; }
  void report_misuse(const std::string& rule) const;
  // For the call's other arguments. Throws.
  void require_alive(const Tracked& argument);

 private:
  Call(Verb verb, ibv_context* context, const Tracked& subject);

  void admit();
  int conclude(int error = 0, const char* why = nullptr) const;
  [[noreturn]] void refuse_as_misuse(const std::string& rule);

  const Verb verb_{};
  std::shared_ptr<Fabric> fabric_;  // null if nobody watches
  const Tracked* tracked_ = nullptr;
  std::string subject_;
  std::string details_;
  bool quiet_ = false;
  bool is_explained_ = false;  // its failure is a fault, or a misuse that has been reported
};

// Throws if the context can no longer be used.
std::unique_lock<std::mutex> take_control(Opened& opened);

// A call on the control path: `body(opened)` runs with the control lock held.
template <class Handle, class Body>
int control(Call& call, Handle* handle, Body body) noexcept {
  return call.run([&] {
    Opened& opened = own(context_of(handle));
    const auto lock = take_control(opened);
    body(opened);
  });
}

template <class Handle, class Body>
int control(Verb verb, Handle* handle, Body body) noexcept {
  Call call(verb, handle);
  return control(call, handle, body);
}

// The same for a call that returns an object, or null: `body(opened, call)`.
template <class Handle, class Body>
auto create(Verb verb, Handle* handle, Body body) noexcept {
  std::invoke_result_t<Body, Opened&, Call&> made = nullptr;
  Call call(verb, handle);
  control(call, handle, [&](Opened& opened) {
    made = body(opened, call);
    call.note("makes " + made->name);
  });
  return made;
}

inline void require(bool holds, int error, const char* rule) {
  if (!holds) refuse(error, rule);
}

// A step of a destroy, taken without the control lock: like libibverbs, it blocks until every event that the program
// has read about `subject` is acknowledged. Strict mode reports a long wait, and goes on.
void await_acknowledgements(const Call& call, EventQueue& events, void* subject);

}  // namespace cqpoll::mock::verbs
