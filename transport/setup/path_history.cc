#include "transport/setup/path_history.h"

#include <algorithm>
#include <tuple>

namespace cqpoll::detail {
namespace {

// A last resort is for a peer that has nothing better. It is not for a device whose proper path is broken.
void drop_last_resorts_of_broken_devices(Candidates& candidates) {
  std::vector<const Device*> broken;
  for (const Candidate& each : candidates) {
    const bool is_broken = each.recent_failure.value_or(PathFailure::mismatch) != PathFailure::mismatch;
    if (is_broken && each.path.tier != Path::Tier::last_resort) broken.push_back(each.device.get());
  }
  std::erase_if(candidates, [&](const Candidate& each) {
    return each.path.tier == Path::Tier::last_resort && std::ranges::count(broken, each.device.get()) != 0;
  });
}

}  // namespace

// A peer can make up any number of names, so the history is limited. Forgetting costs only time.
PathHistory::Peer& PathHistory::peer_named(const std::string& name) {
  constexpr std::size_t kMostPeers = 16384;
  if (peers_.size() >= kMostPeers && !peers_.contains(name)) peers_.clear();
  const auto [entry, is_new] = peers_.try_emplace(name);
  if (is_new) entry->second.turn = peers_seen_++;  // so that peers with one connection each are spread too
  return entry->second;
}

Candidates PathHistory::order(const std::string& peer_name, Candidates candidates, FailedPaths failed_paths) {
  if (candidates.empty()) return candidates;
  const std::lock_guard lock(mutex_);
  Peer& peer = peer_named(peer_name);
  std::map<PathId, int> places_in_device;
  int place = 0;
  for (auto each = candidates.begin(); each != candidates.end(); ++each) {
    place = each != candidates.begin() && each[-1].device == each->device ? place + 1 : 0;
    places_in_device[each->id()] = place;
    const auto failure = peer.failures.find(each->id());
    if (failure != peer.failures.end() && failure->second.is_recent()) each->recent_failure = failure->second.kind;
  }
  drop_last_resorts_of_broken_devices(candidates);

  const auto rank = [&](const Candidate& each) {
    const Clock::time_point failed_at = each.recent_failure ? peer.failures.at(each.id()).at : Clock::time_point::min();
    const auto silence = silences_.find(each.device->id());
    const bool was_silent = silence != silences_.end() && silence->second.is_recent();
    return std::tuple(failed_paths == FailedPaths::last ? failed_at : Clock::time_point::min(), each.path.tier,
                      -each.path.match, places_in_device.at(each.id()),
                      spreads_ ? int{each.device->is_standby()} : -each.path.nearness, failed_at, was_silent,
                      each.device->is_standby());
  };
  std::vector<std::pair<decltype(rank(candidates[0])), std::size_t>> ranked;
  ranked.reserve(candidates.size());
  for (const Candidate& each : candidates) ranked.emplace_back(rank(each), ranked.size());
  std::ranges::sort(ranked);
  if (spreads_) {
    const auto best = std::ranges::count(ranked, ranked[0].first, &decltype(ranked)::value_type::first);
    std::rotate(ranked.begin(), ranked.begin() + static_cast<std::ptrdiff_t>(peer.turn++) % best,
                ranked.begin() + best);
  }
  Candidates ordered;
  ordered.reserve(ranked.size());
  for (const auto& [its_rank, index] : ranked) ordered.push_back(std::move(candidates[index]));
  return ordered;
}

// Connections that fail together count as one failure.
void PathHistory::repeat(Failure& failure, PathFailure kind) {
  constexpr std::chrono::seconds kFirstPenalty{10};
  const auto penalty = failure.is_recent() ? failure.penalty : 2 * failure.penalty;
  failure = {kind, Clock::now(), std::clamp(penalty, kFirstPenalty, 16 * kFirstPenalty)};
}

void PathHistory::note_failure(const std::string& peer, PathId path, PathFailure failure) {
  const std::lock_guard lock(mutex_);
  repeat(peer_named(peer).failures[path], failure);
  if (failure == PathFailure::silence) repeat(silences_[path.device], failure);
}

void PathHistory::note_success(const std::string& peer, PathId path) {
  const std::lock_guard lock(mutex_);
  if (const auto known = peers_.find(peer); known != peers_.end()) known->second.failures.erase(path);
  silences_.erase(path.device);
}

bool PathHistory::has_search(const std::string& peer) const {
  const std::lock_guard lock(mutex_);
  const auto known = peers_.find(peer);
  return known != peers_.end() && known->second.has_search;
}

void PathHistory::set_search(const std::string& peer, bool has_search) {
  const std::lock_guard lock(mutex_);
  peer_named(peer).has_search = has_search;
}

}  // namespace cqpoll::detail
