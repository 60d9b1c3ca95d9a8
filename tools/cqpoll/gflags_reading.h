#pragma once

#include <functional>
#include <string>
#include <vector>

namespace cqpoll::tool {

// This command forgives what editors do to a flag file, but a service reads the file with gflags' own parser. Calls
// `read_forgivingly`, which sets the flags from the file, and returns a line for each way in which that service would
// get other --urma_* values.
std::vector<std::string> compare_with_gflags(const std::string& path, const std::function<void()>& read_forgivingly);

}  // namespace cqpoll::tool
