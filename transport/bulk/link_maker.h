#pragma once

#include <memory>
#include <optional>
#include <string>

#include "transport/lane/shard.h"
#include "transport/wire/rail_note.h"

namespace cqpoll::detail {

// Makes the further links of open connections, on the back end of their first link.
class LinkMaker {
 public:
  struct Nics {
    NicNumber first = kMaxNics;  // of the given device
    NicSet named = 0;            // by TransportOptions::device, whether or not they work now
  };
  struct Wanted {
    std::uint64_t first_device = 0;  // this and the next are the path of the connection's first link
    unsigned first_path = 0;
    NicSet nics = 0;
    std::optional<RailNote> offer{};  // on the server
  };
  struct Made {
    std::unique_ptr<Link> link;
    std::uint64_t device_id = 0;
    NicNumber nic = kMaxNics;
    std::string nic_name;
    std::optional<int> numa_node;
  };

  virtual ~LinkMaker() = default;

  // Any thread.
  virtual Nics nics_beside(std::uint64_t device_id) const = 0;
  // It blocks, and throws Error. The link is not connected.
  virtual Made make_link(const Wanted& wanted, const Shard& shard) = 0;
};

}  // namespace cqpoll::detail
