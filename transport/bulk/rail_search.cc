#include "transport/bulk/rail_search.h"

#include <algorithm>

namespace cqpoll::detail {
namespace {

// The NICs, of one side, that are on more than `count` rails.
NicSet on_more_rails_than(std::ptrdiff_t count, std::span<const Rail> rails, NicNumber Rail::*side) {
  NicSet nics = 0;
  for (const Rail& rail : rails) {
    if (std::ranges::count(rails, rail.*side, side) > count) nics |= only(rail.*side);
  }
  return nics;
}

}  // namespace

std::optional<RailSearch::Choice> RailSearch::first_choice(NicSet own_nics, NicSet peers) const {
  for (unsigned step = 0; step < kMaxNics; ++step) {
    const auto own = static_cast<NicNumber>((first_ + step) % kMaxNics);
    if ((own_nics & only(own)) == 0) continue;
    const auto ruled_out = ruled_out_.find(own);
    const NicSet left = ruled_out != ruled_out_.end() ? peers & ~ruled_out->second : peers;
    if (left != 0) return Choice{own, left};
  }
  return std::nullopt;
}

// A NIC of this side that is on no rail gets the peer's NIC that is on the fewest. The peer's idle NICs come last.
std::optional<RailSearch::Choice> RailSearch::next(std::span<const Rail> rails) {
  is_round_over_ = false;
  while (!to_retry_.empty()) {
    const Rail rail = to_retry_.back();
    to_retry_.pop_back();
    pause_ = kShortestPause;
    if (std::ranges::count(rails, rail) == 0) return Choice{rail.own, only(rail.peer)};
  }
  const NicSet own_in_use = on_more_rails_than(0, rails, &Rail::own);
  for (std::ptrdiff_t shared = 0; shared <= std::ssize(rails); ++shared) {
    const auto choice = first_choice(own_nics_ & ~own_in_use, ~on_more_rails_than(shared, rails, &Rail::peer));
    if (choice) return choice;
  }
  const NicSet idle_peers = peer_nics_ & ~on_more_rails_than(0, rails, &Rail::peer);
  std::optional<Choice> choice = first_choice(own_in_use & ~on_more_rails_than(1, rails, &Rail::own), idle_peers);
  if (!choice) choice = first_choice(own_in_use, idle_peers);
  is_round_over_ = !choice;
  return choice;
}

void RailSearch::on_rail_silent(Rail rail) {
  rule_out({rail.own, only(rail.peer)});
  pause_ = kShortestPause;
}

void RailSearch::on_check() {
  constexpr unsigned kLongestPause = 256;
  if (!is_round_over_ || ruled_out_.empty() || ++checks_since_round_ < pause_) return;
  checks_since_round_ = 0;
  pause_ = std::min(2 * pause_, kLongestPause);
  ruled_out_.clear();
}

bool RailSearch::is_surplus(Rail rail, std::span<const Rail> rails) {
  return std::ranges::count(rails, rail.own, &Rail::own) > 1 && std::ranges::count(rails, rail.peer, &Rail::peer) > 1;
}

}  // namespace cqpoll::detail
