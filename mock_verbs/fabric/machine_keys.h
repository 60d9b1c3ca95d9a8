#pragma once

#include <string>
#include <string_view>

#include "mock_verbs/fabric/machine.h"

// The keys of a machine file. For a bad key or value, each function throws EINVAL with a message that has the remedy.
namespace cqpoll::mock {

// Removes the first blank-separated word from `text`, and returns the word.
std::string take_word(std::string_view& text);

Api parse_api(std::string_view value);
// Takes every key of a device except `vendor`.
void set_device_key(DeviceSpec& device, const std::string& key, std::string_view value);
// Takes every key of a port except those of its tables.
void set_port_key(PortSpec& port, const std::string& key, std::string_view value);
GidEntry parse_gid(std::string_view value);
std::uint16_t parse_pkey(std::string_view value);

}  // namespace cqpoll::mock
