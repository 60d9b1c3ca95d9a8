// How a server answers the link that a client offers. All of this runs on a blocking thread.
#include <algorithm>

#include "runtime/log.h"
#include "transport/setup/server_handshake.h"

namespace cqpoll::detail {
namespace {

std::string names_of(const Providers& providers) {
  std::vector<std::string> names;
  for (const Provider* provider : providers) names.emplace_back(provider->is_in_band() ? "TCP" : provider->name());
  return joined(names, " and ");
}

}  // namespace

// Leaves a connected link in the reply, or throws Error. With neither, it asks for another offer.
void ServerHandshake::answer_offer(Destination destination, bool is_first) try {
  DeviceSet& devices = core_->devices();
  const Provider& provider = devices.provider_of(peer_.link->backend);
  destination.link_address = peer_.link->address;
  std::vector<std::string> reasons;
  const bool is_allowed = std::ranges::count(devices.allowed_providers(), &provider) != 0;
  Candidates candidates = is_allowed ? devices.candidates(provider, destination, reasons) : Candidates();
  if (candidates.empty() && !devices.can_use(provider)) {
    ask_for_other_backend(is_first);
    if (is_allowed) throw no_usable_device(reasons);
    throw Error(Errc::refused, "it is set to use " + names_of(devices.allowed_providers()) + " only");
  }

  // From here on, a client with the search decides what follows a failure.
  reply_.path.set_if(PathNote::wants_another, has_path_search());
  if (client_says(PathNote::provisional)) return;
  if (candidates.empty()) {
    reply_.path.set_if(PathNote::mismatch, has_path_search());
    throw Error(Errc::refused, joined(reasons, "; "));
  }
  offer_first_link(in_order(std::move(candidates), provider));
  connect_offered_link();
  reply_.path.clear(PathNote::wants_another);
  if (!has_path_search()) reply_.path = {};
} catch (const Error& error) {
  new_link_ = {};
  reply_.link.reset();
  reply_.why_no_link = error.what();
  throw;
}

// A client without the search gets only this one link, so one failure must not send it to a path that matches worse.
Candidates ServerHandshake::in_order(Candidates candidates, const Provider& provider) {
  if (client_says(PathNote::is_trial)) {
    if (peer_.path.trial >= candidates.size()) throw Error(Errc::refused, "it has no further path");
    reply_.path.set_if(PathNote::has_other, peer_.path.trial + 1U < candidates.size());
    return {candidates[peer_.path.trial]};
  }
  name_in_history_ = provider.describe(peer_.link->address);
  const auto failed_paths =
      has_path_search() ? PathHistory::FailedPaths::last : PathHistory::FailedPaths::last_of_equals;
  candidates = core_->devices().history().order(name_in_history_, std::move(candidates), failed_paths);
  if ((peer_.features & kSeveralNics) == 0) return candidates;

  // Such a client spreads its connections itself, and a NIC with the name of its own is likely to be on its switch.
  const Path& best = candidates.front().path;
  const auto namesake = std::ranges::find_if(candidates, [&](const Candidate& each) {
    return !each.recent_failure && each.path.tier == best.tier && each.path.match == best.match &&
           peer_.path.name.starts_with(NicTable::name_of(*each.device) + ":");
  });
  if (namesake != candidates.end()) std::rotate(candidates.begin(), namesake, namesake + 1);
  return candidates;
}

// A device that cannot make one link cannot make another, so its other paths are skipped.
void ServerHandshake::offer_first_link(Candidates candidates) {
  Error first_failure;
  while (!candidates.empty()) {
    const Candidate candidate = candidates.front();
    try {
      offer_link(reply_, candidate);
      reply_.path.set_if(PathNote::has_other, candidates.size() > 1 && !candidates[1].recent_failure);
      return;
    } catch (const Error& error) {
      if (!first_failure) first_failure = error;
      std::erase_if(candidates, [&](const Candidate& each) { return each.device == candidate.device; });
    }
  }
  throw Error(first_failure);
}

void ServerHandshake::connect_offered_link() try { connect_link(peer_.link->address); } catch (const Error& error) {
  if (!name_in_history_.empty()) {
    core_->devices().history().note_failure(name_in_history_, new_link_.candidate.id(), PathFailure::error);
  }
  throw Error(error.code(), describe_path() + ": " + error.what());
}

// A client without the search can be asked only once, and only for the back end that it has named.
void ServerHandshake::ask_for_other_backend(bool is_first) {
  DeviceSet& devices = core_->devices();
  for (const Provider* other : devices.allowed_providers()) {
    const bool may_ask = client_says(PathNote::has_other) || (is_first && other->code() == peer_.other_backend);
    if (other->is_in_band() || other->code() == peer_.link->backend || !may_ask || !devices.can_use(*other)) continue;
    reply_.other_backend = other->code();
    reply_.path.set_if(PathNote::wants_another, has_path_search());
    reply_.path.set_if(PathNote::mismatch, has_path_search());
    return;
  }
}

}  // namespace cqpoll::detail
