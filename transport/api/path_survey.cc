#include "transport/api/path_survey.h"

#include <future>

#include "runtime/log.h"
#include "transport/api/blocking_connect.h"
#include "transport/api/wait_for_closes.h"
#include "transport/backends/providers.h"
#include "transport/setup/client_handshake.h"

namespace cqpoll::detail {
namespace {

// Long enough for the kernel to give up on a neighbour, on both sides.
constexpr std::chrono::milliseconds kLongestTrial{3000};

// What the listener's hello has said.
struct Reply {
  std::string own_end;
  std::string peer_end;
  bool has_other = false;
  bool can_pad = false;
};

struct TrialResult {
  Reply reply;
  Error outcome;
  std::chrono::nanoseconds round_trip{};
};

Reply reply_in(const Hello& hello, const Provider& provider, const std::string& own_end) {
  Reply reply{own_end, hello.path.name.empty() ? "" : in_quotes(hello.path.name)};
  if (hello.link && hello.link->backend == provider.code()) {
    reply.peer_end += (reply.peer_end.empty() ? "(" : " (") + provider.describe(hello.link->address) + ")";
  }
  reply.can_pad = (hello.features & kPathSearch) != 0;
  reply.has_other = reply.can_pad && hello.path.has(PathNote::has_other);
  return reply;
}

TrialResult run_trial(const std::shared_ptr<TransportCore>& core, const std::string& address, PathTrial trial) {
  const auto replied = std::make_shared<std::promise<Reply>>();
  std::future<Reply> reply = replied->get_future();
  TrialResult result{{trial.own.name()}};
  trial.on_reply = [replied, &provider = trial.own.device->provider(), is_first = true](
                       const Hello& hello, const std::string& own_end) mutable {
    if (std::exchange(is_first, false)) replied->set_value(reply_in(hello, provider, own_end));
  };
  const ConnectOptions options{.timeout = std::min(core->options.peer_timeout, kLongestTrial)};
  try {
    const Connection connection = connect_and_wait({}, options, *options.timeout, [&](Handlers handlers) {
      ClientHandshake::Target target{address, NameLookup::start(core->name_lookups(), address)};
      const auto handshake = std::make_shared<ClientHandshake>(core, std::move(target), options,
                                                               std::make_shared<PathTrial>(std::move(trial)));
      return ClientHandshake::connect(handshake, std::move(handlers));
    });
    result.round_trip = connection.stats().round_trip;
  } catch (const Error& error) {
    result.outcome = error;
  }
  if (reply.wait_for(std::chrono::seconds(0)) == std::future_status::ready) result.reply = reply.get();
  return result;
}

std::vector<PathReport> survey_from(const std::shared_ptr<TransportCore>& core, const std::string& address,
                                    const Candidate& own) {
  std::vector<PathReport> reports;
  for (std::uint8_t peer_path = 0;; ++peer_path) {
    const TrialResult small = run_trial(core, address, {own, peer_path});
    PathReport& report = reports.emplace_back(
        PathReport{std::string(own.device->provider().name()), small.reply.own_end, small.reply.peer_end,
                   own.path.tier == Path::Tier::last_resort, small.outcome, std::nullopt, small.round_trip});
    if (!small.outcome && small.reply.can_pad) report.large = run_trial(core, address, {own, peer_path, true}).outcome;
    if (!small.reply.has_other || peer_path == UINT8_MAX) return reports;
  }
}

}  // namespace

// A silent pair costs a whole timeout, so this host's paths are tried side by side.
std::vector<PathReport> survey_paths(const Runtime& runtime, TransportOptions options, const std::string& address) {
  static_cast<void>(resolve(address));  // so that a bad address is one error, and not one for each path
  const Providers allowed = allowed_providers(all_providers(), options);
  options.backends.clear();
  for (const Provider* provider : allowed) {
    if (!provider->is_in_band()) options.backends.push_back(provider->backend());
  }
  if (options.backends.empty()) throw Error(Errc::invalid_option, "TCP has no paths to try; allow verbs, urma or shm");
  options.backend = Backend::automatic;
  const auto core = make_guarded<TransportCore>(all_providers(), runtime, runtime.group().pollers(), options);

  std::vector<std::future<std::vector<PathReport>>> surveys;
  std::vector<std::string> passed_over;
  for (const Provider* provider : core->devices().allowed_providers()) {
    for (const Candidate& own : core->devices().candidates(*provider, {}, passed_over)) {
      surveys.push_back(std::async(std::launch::async, survey_from, core, address, own));
    }
  }
  std::vector<PathReport> reports;
  for (auto& survey : surveys) std::ranges::move(survey.get(), std::back_inserter(reports));
  static_cast<void>(wait_for_closes(*core, kLongestTrial));
  return reports;
}

}  // namespace cqpoll::detail
