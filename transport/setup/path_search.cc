#include "transport/setup/path_search.h"

#include <algorithm>
#include <utility>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

using std::chrono::milliseconds;

bool is_named(const Device& device, const std::string& wanted) {
  return wanted == device.name() || wanted == device.name() + ":" + std::to_string(device.port_number());
}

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

void PathSearch::restrict_to(const Candidate& candidate) {
  providers_.clear();
  after_tcp_.clear();
  queue_ = {candidate};
  server_ = Server::has_search;
}

void PathSearch::load(const Provider& provider) {
  Candidates found = devices_.candidates(provider, destination_, passed_over_);
  if (!wanted_device_.empty() && !found.empty()) {
    std::erase_if(found, [this](const Candidate& each) { return !is_named(*each.device, wanted_device_); });
    if (found.empty())
      passed_over_.push_back(std::string(provider.name()) + " has no usable " + quoted(wanted_device_));
  }
  listed_.clear();
  for (const Candidate& each : found) listed_.push_back(each.id());
  for (Candidate& each : devices_.history().order(peer_, std::move(found))) {
    (each.recent_failure == PathFailure::silence ? silent_before_ : queue_).push_back(std::move(each));
  }
}

// If TCP will do, a connection spends only one short probe on the paths that were silent before.
bool PathSearch::refill() {
  while (queue_.empty() && !providers_.empty()) {
    const Provider& provider = *providers_.front();
    providers_.erase(providers_.begin());
    load(provider);
  }
  if (queue_.empty() && !silent_before_.empty()) {
    queue_ = std::exchange(silent_before_, {});
    if (may_use_tcp()) queue_.erase(queue_.begin() + 1, queue_.end());
  }
  const bool is_patient = !may_use_tcp() || (end_of_patience_ && Clock::now() + short_probe_ < *end_of_patience_);
  if (queue_.empty() && !silent_now_.empty() && is_patient) {
    queue_ = std::exchange(silent_now_, {});
    round_ = std::min(round_ + 1, 8U);
  }
  return !queue_.empty();
}

// The path that a release without the search would have offered, and so the one that such a server is set up to meet.
Candidates::iterator PathSearch::default_candidate() {
  auto best = queue_.end();
  for (auto each = queue_.begin(); each != queue_.end(); ++each) {
    if (!each->path.is_default || each->recent_failure) continue;
    if (devices_.spreads() && !each->device->is_standby()) return each;
    const auto place = [this](const Candidate& candidate) { return std::ranges::find(listed_, candidate.id()); };
    if (best == queue_.end() || place(*each) < place(*best)) best = each;
  }
  return best != queue_.end() ? best : queue_.begin();
}

// The last quarter of the time is kept for TCP.
const Candidate* PathSearch::next() {
  const bool is_late = Clock::now() + short_probe_ > start_ + (may_use_tcp() ? timeout_ * 3 / 4 : timeout_ * 7 / 8);
  if ((is_late && !reasons_.empty()) || !refill()) return nullptr;
  const bool expects_search =
      server_ == Server::has_search || (server_ == Server::unknown && devices_.history().has_search(peer_));
  const auto chosen = expects_search ? queue_.begin() : default_candidate();
  is_provisional_ = chosen != queue_.begin();
  current_ = *chosen;
  if (!is_provisional_) queue_.erase(chosen);
  return &*current_;
}

bool PathSearch::has_other_path() const {
  const auto is_worth_trying = [this](const Candidate& each) {
    return each.path.tier != Path::Tier::last_resort || !current_ || each.device != current_->device;
  };
  return std::ranges::any_of(queue_, is_worth_trying) || !silent_before_.empty() || !silent_now_.empty();
}

PathNote PathSearch::note() const {
  PathNote note;
  note.set(PathNote::has_other, has_other_path() || !providers_.empty() || !after_tcp_.empty());
  note.set(PathNote::provisional, is_provisional_);
  return note;
}

std::optional<BackendCode> PathSearch::other_backend() const {
  return providers_.empty() ? std::nullopt : providers_.front()->code();
}

void PathSearch::on_reply(const Hello& reply) {
  server_ = (reply.features & kPathSearch) != 0 ? Server::has_search : Server::has_no_search;
  if (current_) devices_.history().set_search(peer_, server_ == Server::has_search);
  server_has_other_ = server_ == Server::has_search && reply.path.has(PathNote::has_other);
  server_takes_tcp_ = reply.takes_tcp;
  if (!server_takes_tcp_) {
    providers_.insert(providers_.end(), after_tcp_.begin(), after_tcp_.end());
    after_tcp_.clear();
  }
  if (reply.other_backend) {  // it lacks the back end that was offered
    queue_.clear();
    silent_before_.clear();
  }
}

// A path that works answers at once. So while there are others, a silent path gets only a short probe, and a longer one
// if those fail too.
std::optional<milliseconds> PathSearch::start_probe() {
  const Clock::time_point now = Clock::now();
  if (!end_of_patience_) end_of_patience_ = now + std::min<milliseconds>(timeout_ / 2, std::chrono::seconds(3));
  const bool is_only_path = !server_has_other_ && (server_ == Server::has_no_search || !has_other_path());
  const bool has_nothing_else = server_ == Server::has_no_search || (providers_.empty() && reasons_.empty());
  if (is_only_path && has_nothing_else && !may_use_tcp()) return std::nullopt;
  if (may_use_tcp() && current_ && current_->recent_failure == PathFailure::silence) return short_probe_;

  const Clock::time_point end = may_use_tcp() || !providers_.empty() ? *end_of_patience_ : start_ + timeout_ * 7 / 8;
  const milliseconds left = std::max(std::chrono::ceil<milliseconds>(end - now), short_probe_);
  return is_only_path ? left : std::min(short_probe_ * (1 << 2 * round_), left);
}

void PathSearch::note_reason(const Error& reason) {
  if (!first_code_) first_code_ = reason.code();
  if (round_ == 0 && std::ranges::count(reasons_, reason.what()) == 0) reasons_.emplace_back(reason.what());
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
    silent_now_.push_back(failed);  // this side, and not the device, has given up on it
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
