#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>

namespace cqpoll::detail {

// Reads those counters in a port's sysfs folder that tell of errors, loss or congestion. It may wait for firmware.
std::map<std::string, std::uint64_t> read_port_counters(const std::filesystem::path& port_folder);

}  // namespace cqpoll::detail
