#include "tools/cqpoll/perf/local_server.h"

#include <fcntl.h>

#include <array>
#include <csignal>
#include <sstream>

#include "runtime/cpus.h"
#include "tools/cqpoll/commands.h"
#include "tools/cqpoll/loopback.h"
#include "tools/cqpoll/perf/server.h"

namespace cqpoll::tool {
namespace {

using detail::UniqueFd;

// Writes "0 ADDRESS CPU..." or "CODE what went wrong" to `news`, and closes it.
int run_child(const PerfSettings& settings, UniqueFd news) {
  const auto tell = [&](const std::string& text) {
    const UniqueFd closed_after = std::move(news);
    return ::write(closed_after.get(), text.data(), text.size());
  };
  ::setpgid(0, 0);  // Ctrl-C is for the client, which ends the server when it has finished
  std::signal(SIGTTOU, SIG_IGN);
  try {
    serve(settings, [&](const std::string& address, const std::vector<int>& cpus) {
      tell("0 " + address + " " + detail::format_cpu_list(cpus));
    });
    return 0;
  } catch (const Error& error) {
    const Errc code = error.code() == Errc::invalid_option ? Errc::invalid_option : Errc::no_device;
    tell(std::to_string(static_cast<int>(code)) + " " + error.what());
    return kFailed;
  }
}

std::string read_to_end(const UniqueFd& fd) {
  std::string text;
  std::array<char, 512> chunk{};
  for (ssize_t count = 0; (count = ::read(fd.get(), chunk.data(), chunk.size())) > 0;) {
    text.append(chunk.data(), static_cast<std::size_t>(count));
  }
  return text;
}

}  // namespace

LocalServer::LocalServer(PerfSettings settings) {
  const std::optional<std::string> address = loopback_address();
  if (!address) {
    throw Error(
        std::make_error_code(std::errc::network_down),
        "the loopback interface is down or has no address; run `ip link set lo up`, or use --listen and --connect");
  }
  settings.listen = *address;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw detail::system_failure("pipe");
  const UniqueFd from_child(ends[0]);
  UniqueFd to_parent(ends[1]);
  worker_ = Worker::start([&] { return run_child(settings, std::move(to_parent)); });
  to_parent = {};

  std::istringstream news(read_to_end(from_child));
  int code = 0;
  std::string rest;
  if (news >> code && code == 0 && news >> address_) {
    if (news >> rest) cpus_ = detail::parse_cpu_list(rest);
    return;
  }
  const WorkerEnd end = worker_->wait();
  if (code == 0) throw Error(Errc::peer_lost, "the server did not start: " + end.description);
  std::getline(news >> std::ws, rest);
  throw Error(static_cast<Errc>(code), rest);
}

// Its sockets close a moment before it can be waited for.
std::optional<std::string> LocalServer::cause_of_death() const {
  const std::optional<WorkerEnd> end = worker_->wait_for(std::chrono::milliseconds(500));
  return end ? std::optional(end->description) : std::nullopt;
}

}  // namespace cqpoll::tool
