#include "transport/backends/rdma/port_counters.h"

#include <algorithm>
#include <array>
#include <fstream>

namespace cqpoll::detail {
namespace {

// Each driver has its own names, such as symbol_error, out_of_buffer, to_retransmits, ip4InDiscards and np_cnp_sent. A
// counter is wanted if its name has one of these words.
constexpr std::array kWords{"err",  "drop",   "iscards",  "downed", "out_of", "duplicate", "dup_req",
                            "_nak", "etrans", "exceeded", "cnp",    "ecn",    "NoRoutes"};

bool is_wanted(const std::string& name) {
  return std::ranges::any_of(kWords, [&](const char* word) { return name.find(word) != std::string::npos; });
}

}  // namespace

std::map<std::string, std::uint64_t> read_port_counters(const std::filesystem::path& port_folder) {
  std::map<std::string, std::uint64_t> counters;
  for (const char* folder : {"counters", "hw_counters"}) {
    std::error_code error;  // most drivers lack one of the folders, and a device can be removed meanwhile
    for (std::filesystem::directory_iterator file(port_folder / folder, error); file != end(file);
         file.increment(error)) {
      const std::string name = file->path().filename();
      if (std::uint64_t value = 0; is_wanted(name) && std::ifstream(file->path()) >> value) counters[name] = value;
    }
  }
  return counters;
}

}  // namespace cqpoll::detail
