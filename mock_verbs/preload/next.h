#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstddef>

// The interposer is loaded into every program of a launch, so it is never sanitized, and needs only the C library.
namespace cqpoll::mock {

template <std::size_t size>
struct SymbolName {
  constexpr SymbolName(const char (&name)[size]) { std::copy_n(name, size, text); }

  char text[size]{};
};

// The definition of a function that the interposer's own definition hides. It is looked up when the interposer is
// loaded, because signal handlers may call such functions.
template <SymbolName name>
inline void* const next_definition = ::dlsym(RTLD_NEXT, name.text);

// Another library's constructor may make a call before the interposer's constructors have run.
template <SymbolName name, class Function>
Function* next() {
  void* const found = next_definition<name>;
  return reinterpret_cast<Function*>(found != nullptr ? found : ::dlsym(RTLD_NEXT, name.text));
}

}  // namespace cqpoll::mock
