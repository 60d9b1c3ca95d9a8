#pragma once

#include <filesystem>

// Sets the variables by which the processes of a launch come to load the mock. Both functions throw std::system_error.
namespace cqpoll::mock {

void put_on_library_path(const std::filesystem::path& library_folder);

// An RPATH outranks the library path, and a script may reset that path. Neither matters to a library that is preloaded.
// `temporary_folder` may be empty.
void preload_from(const std::filesystem::path& library_folder, const std::filesystem::path& temporary_folder);

}  // namespace cqpoll::mock
