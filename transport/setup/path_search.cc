#include "transport/setup/path_search.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

using std::chrono::milliseconds;

bool is_local(const Candidate& candidate) { return candidate.device->provider().is_local(); }

}  // namespace

PathSearch::PathSearch(DeviceSet& devices, std::string peer, std::string wanted_device, milliseconds timeout)
    : devices_(devices),
      peer_(std::move(peer)),
      wanted_device_(std::move(wanted_device)),
      timeout_(timeout),
      short_probe_(std::clamp(timeout / 8, milliseconds(1), milliseconds(500))) {
  const Providers& allowed = devices.allowed_providers();
  const auto tcp = std::ranges::find_if(allowed, &Provider::is_in_band);
  providers_.assign(allowed.begin(), tcp);
  if (tcp != allowed.end()) after_tcp_.assign(tcp + 1, allowed.end());
}

// Closing a device is slow, and this object may be the last owner of one that has been removed.
PathSearch::~PathSearch() {
  const auto release = [this](Candidate& each) {
    if (each.device->is_dead()) devices_.blocking().destroy(std::move(each.device));
  };
  if (current_) release(*current_);
  for (Candidates* list : {&queue_, &silent_in_history_, &to_probe_again_}) std::ranges::for_each(*list, release);
}

void PathSearch::restrict_to(const Candidate& candidate) {
  providers_.clear();
  after_tcp_.clear();
  queue_ = {candidate};
  server_ = Server::has_search;
}

void PathSearch::load(const Provider& provider) {
  Candidates found = devices_.candidates(provider, destination_, passed_over_);
  if (!wanted_device_.empty() && !found.empty()) {
    std::erase_if(found, [this](const Candidate& each) { return !each.is_on(wanted_device_); });
    if (found.empty())
      passed_over_.push_back(std::string(provider.name()) + " has no usable " + in_quotes(wanted_device_));
  }
  listed_.clear();
  for (const Candidate& each : found) listed_.push_back(each.id());
  const bool may_defer = expects_search();
  for (Candidate& each : devices_.history().order(peer_, std::move(found))) {
    (may_defer && each.recent_failure == PathFailure::silence ? silent_in_history_ : queue_).push_back(std::move(each));
  }
}

// A server without the search has no local back end either, so the first offer to an unknown server must be another. If
// TCP will do, a connection spends only one short probe on the paths that were silent before.
bool PathSearch::refill() {
  const auto needs_more = [this] { return expects_search() ? queue_.empty() : std::ranges::all_of(queue_, is_local); };
  while (!providers_.empty() && needs_more()) {
    const Provider& provider = *providers_.front();
    providers_.erase(providers_.begin());
    load(provider);
  }
  if (queue_.empty() && !silent_in_history_.empty()) {
    queue_ = std::exchange(silent_in_history_, {});
    if (may_use_tcp()) queue_.erase(queue_.begin() + 1, queue_.end());
  }
  const bool has_time = !may_use_tcp() || (end_of_probing_ && Clock::now() + short_probe_ < *end_of_probing_);
  if (queue_.empty() && !to_probe_again_.empty() && has_time) {
    queue_ = std::exchange(to_probe_again_, {});
    growth_ = std::min(4 * growth_, 1 << 16);
  }
  return !queue_.empty();
}

// The path that a release without the search would have offered, and so the one that such a server is set up to meet.
Candidates::iterator PathSearch::default_candidate() {
  auto best = queue_.end();
  for (auto each = queue_.begin(); each != queue_.end(); ++each) {
    if (!each->path.is_default) continue;
    if (devices_.spreads() && !each->device->is_standby()) return each;
    const auto place = [this](const Candidate& candidate) { return std::ranges::find(listed_, candidate.id()); };
    if (best == queue_.end() || place(*each) < place(*best)) best = each;
  }
  if (best == queue_.end()) best = std::ranges::find_if_not(queue_, is_local);
  return best != queue_.end() ? best : queue_.begin();
}

bool PathSearch::expects_search() const {
  return server_ == Server::unknown ? devices_.history().has_search(peer_) : server_ == Server::has_search;
}

// The last quarter of the time is kept for TCP. Otherwise the last eighth is kept, so that the search ends with its own
// reasons, and not with the handshake's timeout.
PathSearch::Clock::time_point PathSearch::end_of_search() const {
  return start_ + (may_use_tcp() ? timeout_ * 3 / 4 : timeout_ * 7 / 8);
}

const Candidate* PathSearch::next() {
  const bool is_late = !reasons_.empty() && Clock::now() + short_probe_ > end_of_search();
  if (is_late || replies_ + 1 >= Hello::kMostInOneHandshake || !refill()) return nullptr;
  const auto chosen = expects_search() ? queue_.begin() : default_candidate();
  is_provisional_ = chosen != queue_.begin();
  current_ = *chosen;
  if (!is_provisional_) queue_.erase(chosen);
  return &*current_;
}

bool PathSearch::has_other_path() const {
  const auto is_worth_trying = [this](const Candidate& each) {
    return each.path.tier != Path::Tier::last_resort || !current_ || each.device != current_->device;
  };
  return std::ranges::any_of(queue_, is_worth_trying) || !silent_in_history_.empty() || !to_probe_again_.empty();
}

PathNote PathSearch::note() const {
  PathNote note;
  note.set_if(PathNote::has_other, has_other_path() || !providers_.empty() || !after_tcp_.empty());
  note.set_if(PathNote::provisional, is_provisional_);
  return note;
}

std::optional<BackendCode> PathSearch::other_backend() const {
  const auto next = expects_search() ? providers_.begin() : std::ranges::find_if_not(providers_, &Provider::is_local);
  return next != providers_.end() ? (*next)->code() : std::nullopt;
}

void PathSearch::on_reply(const Hello& reply) {
  server_ = (reply.features & kPathSearch) != 0 ? Server::has_search : Server::has_no_search;
  if (current_) devices_.history().set_search(peer_, server_ == Server::has_search);
  if (server_ == Server::has_no_search) {
    std::erase_if(queue_, is_local);
    for (Providers* list : {&providers_, &after_tcp_}) std::erase_if(*list, std::mem_fn(&Provider::is_local));
  }
  server_has_other_ = server_ == Server::has_search && reply.path.has(PathNote::has_other);
  server_takes_tcp_ = reply.takes_tcp;
  if (!server_takes_tcp_) {
    providers_.insert(providers_.end(), after_tcp_.begin(), after_tcp_.end());
    after_tcp_.clear();
  }
  ++replies_;
}

void PathSearch::on_backend_lacking() {
  const auto is_lacking = [this](const Candidate& each) {
    return current_ && &each.device->provider() == &current_->device->provider();
  };
  for (Candidates* list : {&queue_, &silent_in_history_, &to_probe_again_}) std::erase_if(*list, is_lacking);
}

// A path that works answers at once. So while there are others, a path gets only a short probe, which is four times as
// long in each further round. The only path gets all the time that there is for probing.
std::optional<milliseconds> PathSearch::start_probe() {
  const Clock::time_point now = Clock::now();
  if (!end_of_probing_) end_of_probing_ = now + std::min<milliseconds>(timeout_ / 2, std::chrono::seconds(3));
  const bool can_offer_again = server_ == Server::has_search;
  const bool has_other_pair = server_has_other_ || (can_offer_again && has_other_path());
  const bool has_other_backend = may_use_tcp() || (can_offer_again && !providers_.empty());
  // The handshake's own timeout will do, unless earlier failures have to be reported too.
  if (!has_other_pair && !has_other_backend && (reasons_.empty() || !can_offer_again)) return std::nullopt;
  if (may_use_tcp() && current_ && current_->recent_failure == PathFailure::silence) return short_probe_;

  const Clock::time_point end = has_other_backend ? *end_of_probing_ : end_of_search();
  const milliseconds left = std::max(std::chrono::ceil<milliseconds>(end - now), short_probe_);
  return has_other_pair ? std::min(short_probe_ * growth_, left) : left;
}

void PathSearch::note_reason(const Error& reason) {
  if (!first_code_) first_code_ = reason.code();
  if (growth_ == 1 && std::ranges::count(reasons_, reason.what()) == 0) reasons_.emplace_back(reason.what());
}

void PathSearch::on_failure(PathFailure failure, const Error& reason) {
  if (!current_) return;
  note_reason(reason);
  const Candidate& failed = *current_;
  if (failure != PathFailure::mismatch && failed.path.tier != Path::Tier::last_resort) {
    std::erase_if(queue_, [&](const Candidate& each) {
      return each.device == failed.device && each.path.tier == Path::Tier::last_resort;
    });
  }
  if (server_has_other_) {
    const auto is_worse = [&](const Candidate& each) { return each.path.tier > failed.path.tier; };
    queue_.insert(std::ranges::find_if(queue_, is_worse), failed);
  } else if (reason.code() == Errc::timed_out && !(may_use_tcp() && failed.recent_failure == PathFailure::silence)) {
    to_probe_again_.push_back(failed);  // this side, and not the device, has given up on it
  }
}

void PathSearch::on_device_failure(const Error& reason) {
  note_reason(reason);
  std::erase_if(queue_, [this](const Candidate& each) { return current_ && each.device == current_->device; });
}

Error PathSearch::failure() const {
  if (!reasons_.empty()) return {first_code_, joined(reasons_, "; ")};
  if (!passed_over_.empty()) return no_usable_device(passed_over_);
  const bool has_only_tcp = devices_.allowed_providers().size() == 1;
  return {Errc::refused, has_only_tcp ? "it is set to use TCP only" : "it is set to prefer TCP"};
}

}  // namespace cqpoll::detail
