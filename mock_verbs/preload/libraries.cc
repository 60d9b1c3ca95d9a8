// Makes dlopen() find the mock's libraries, whatever folder or version the program names.
#include <array>
#include <climits>
#include <cstdio>
#include <cstring>
#include <string_view>

#include "mock_verbs/preload/next.h"

using cqpoll::mock::next;

namespace {

using namespace std::string_view_literals;

// Returns the name, in the mock's folder, of the library that `file` stands for, or an empty name.
std::string_view mock_library_for(const char* file) {
  if (file == nullptr) return {};
  const char* const slash = std::strrchr(file, '/');
  const std::string_view name = slash != nullptr ? slash + 1 : file;
  for (const std::string_view library :
       {"libibverbs.so"sv, "librdmacm.so"sv, "liburma.so"sv, CQPOLL_URMA_MODULE ""sv}) {
    if (name.starts_with(library) && (name.size() == library.size() || name[library.size()] == '.')) return library;
  }
  return {};
}

[[gnu::noinline]] void* open_from_own_folder(std::string_view library, int flags) {
  Dl_info own{};
  ::dladdr(reinterpret_cast<void*>(&open_from_own_folder), &own);
  const auto folder_length = static_cast<int>(std::string_view(own.dli_fname).rfind('/') + 1);
  std::array<char, PATH_MAX> path{};
  std::snprintf(path.data(), path.size(), "%.*s%s", folder_length, own.dli_fname, library.data());
  return next<"dlopen", void*(const char*, int)>()(path.data(), flags);
}

}  // namespace

// dlopen() takes the RPATH and $ORIGIN of the library to which it returns. So the last call must be a jump, for which
// this file is always optimised.
extern "C" void* dlopen(const char* file, int flags) noexcept {
  if (const std::string_view library = mock_library_for(file); !library.empty())
    return open_from_own_folder(library, flags);
  return next<"dlopen", void*(const char*, int) noexcept>()(file, flags);
}

// This default covers programs whose environment has lost the ASAN_OPTIONS that the launcher set.
extern "C" const char* __asan_default_options() { return "verify_asan_link_order=0"; }
