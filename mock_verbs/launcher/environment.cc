#include "mock_verbs/launcher/environment.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {
namespace {

constexpr const char* kInterposer = "libcqpoll_interposer.so";
constexpr std::array kLibraries{"libibverbs.so.1", "librdmacm.so.1", "liburma.so.0"};

std::string value_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

void put_in_front(const char* variable, const std::string& value) {
  const std::string before = value_of(variable);
  ::setenv(variable, (before.empty() ? value : value + ":" + before).c_str(), 1);
}

// A path in LD_PRELOAD cannot hold a space, so a link may have to stand for the folder. If that does not help, the path
// is empty, and the loader searches for each library.
std::filesystem::path without_spaces(const std::filesystem::path& folder, const std::filesystem::path& temporary) {
  const auto is_plain = [](const std::string& path) { return path.find_first_of(" :") == std::string::npos; };
  if (is_plain(folder)) return folder;
  if (temporary.empty() || !is_plain(temporary)) return {};
  std::filesystem::create_directory_symlink(folder, temporary / "lib");
  return temporary / "lib";
}

}  // namespace

void put_on_library_path(const std::filesystem::path& library_folder) {
  const std::string path = library_folder.string();
  if (path.find_first_of(":;") != std::string::npos) {
    refuse(EINVAL, "LD_LIBRARY_PATH cannot hold " + path + "; move cqpoll to a path without ':' or ';'");
  }
  put_in_front("LD_LIBRARY_PATH", path);
}

// The mock comes last, so that the user's own preloaded libraries can still wrap its functions.
void preload_from(const std::filesystem::path& library_folder, const std::filesystem::path& temporary_folder) {
  const std::filesystem::path folder = without_spaces(library_folder, temporary_folder);
  std::string list = folder / kInterposer;
  std::string before = value_of("LD_PRELOAD");
  std::ranges::replace(before, ' ', ':');
  for (std::string_view rest = before; !rest.empty();) {
    const std::filesystem::path entry = take_until(rest, ':');
    const std::string name = entry.filename();
    const bool is_replaced = name == kInterposer || std::ranges::count(kLibraries, name) != 0;  // by an inner launch
    if (!name.empty() && !is_replaced) list.append(":").append(entry);
  }
#ifndef CQPOLL_MOCK_IS_SANITIZED  // A sanitized mock would stop every program that has no such sanitizer.
  for (const char* library : kLibraries) list.append(":").append(folder / library);
#endif
  ::setenv("LD_PRELOAD", list.c_str(), 1);
  // Without this option, AddressSanitizer refuses to run after any preloaded library.
  put_in_front("ASAN_OPTIONS", "verify_asan_link_order=0");
}

}  // namespace cqpoll::mock
