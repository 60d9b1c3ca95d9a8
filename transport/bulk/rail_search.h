#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "transport/bulk/rail_records.h"

namespace cqpoll::detail {

// Decides which rail a client tries next. The goal is that every NIC of either side is on a rail, with as few rails as
// that takes. It does no I/O. Only the connection's poller may call it, and each call may throw std::bad_alloc.
class RailSearch {
 public:
  struct Choice {
    NicNumber own = kMaxNics;
    NicSet peers = 0;  // the server chooses among these
  };

  // The search begins at `first`, so that connections with few rails are spread as their first links are.
  RailSearch(NicNumber first, NicSet own_nics) : first_(first), own_nics_(own_nics | only(first)) {}

  void set_peer_nics(NicSet named) { peer_nics_ = named; }
  // `rails` are those that are up. Returns nothing if nothing is worth trying for now.
  std::optional<Choice> next(std::span<const Rail> rails);
  // The choice is not made again until the next round.
  void rule_out(const Choice& choice) { ruled_out_[choice.own] |= choice.peers; }
  // The rail is tried again before any other, because it may well be healthy: a stale key ends a lane too.
  void on_lane_failed(Rail rail) { to_retry_.push_back(rail); }
  void on_rail_silent(Rail rail);
  // Call it for each check. The time between rounds doubles, up to 64 rail timeouts, until a rail fails.
  void on_check();

  // Whether both of that rail's NICs are on other rails too.
  static bool is_surplus(Rail rail, std::span<const Rail> rails);

 private:
  static constexpr unsigned kShortestPause = 2;

  std::optional<Choice> first_choice(NicSet own_nics, NicSet peers) const;

  const NicNumber first_;
  const NicSet own_nics_;
  NicSet peer_nics_ = 0;
  std::map<NicNumber, NicSet> ruled_out_;
  std::vector<Rail> to_retry_;
  bool is_round_over_ = false;
  unsigned checks_since_round_ = 0;
  unsigned pause_ = kShortestPause;  // in checks
};

}  // namespace cqpoll::detail
