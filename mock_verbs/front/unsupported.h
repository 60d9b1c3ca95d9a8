#pragma once

#include <cerrno>

// Each of these defines the exported function `name`, which ignores its arguments, sets errno to EOPNOTSUPP and returns
// `result`. The function has another name in the source, so it does not matter whether the installed headers are new
// enough to declare it.
#define CQPOLL_UNSUPPORTED(Result, name, result) \
  Result unsupported_##name() asm(#name);        \
  Result unsupported_##name() {                  \
    errno = EOPNOTSUPP;                          \
    return result;                               \
  }
#define CQPOLL_RETURNS_ERRNO(name) CQPOLL_UNSUPPORTED(int, name, EOPNOTSUPP)
#define CQPOLL_RETURNS_MINUS_ONE(name) CQPOLL_UNSUPPORTED(int, name, -1)
#define CQPOLL_RETURNS_NULL(name) CQPOLL_UNSUPPORTED(const void*, name, nullptr)
