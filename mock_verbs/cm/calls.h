#pragma once

#include "mock_verbs/front/call.h"

namespace cqpoll::mock::cm {

// Runs `body` as a Call, which is counted, traced and open to faults. Returns 0, or -1 with errno set.
template <class Body>
int call_on(Verb verb, const Tracked& subject, Body body) {
  return Call(verb, subject).run(body) != 0 ? -1 : 0;
}

// Returns `object`, the result of the libibverbs or librdmacm function `call`. If the result is null, throws the error
// that the function left in errno.
template <class Made>
Made* check_created(Made* object, const char* call) {
  if (object == nullptr) refuse_for_errno(call);
  return object;
}

}  // namespace cqpoll::mock::cm
