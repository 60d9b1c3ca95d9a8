#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/backend_api/provider.h"

namespace cqpoll::detail {

enum class PathFailure : std::uint8_t {
  mismatch,  // the peer has no path that agrees with it
  error,     // a call or a request has failed
  silence,   // nothing came back in time
};

// Names a path without keeping its device open.
struct PathId {
  std::uint64_t device = 0;
  unsigned number = 0;

  auto operator<=>(const PathId&) const = default;  // NOLINT(modernize-use-nullptr): it misreads the implicit `!= 0`
};

// A path of one of this side's devices, which a connection may try.
struct Candidate {
  PathId id() const { return {device->id(), path.number}; }
  // As TransportOptions::device would name it.
  std::string name() const {
    if (device->provider().is_local()) return device->name();
    return device->name() + ":" + std::to_string(device->port_number()) + ":" + std::to_string(path.address_index);
  }
  // Takes "NAME[:PORT]".
  bool is_on(const std::string& wanted) const {
    return wanted == device->name() || wanted == device->name() + ":" + std::to_string(device->port_number());
  }

  std::shared_ptr<Device> device;
  Path path;
  std::optional<PathFailure> recent_failure{};  // with this peer
};
using Candidates = std::vector<Candidate>;

// What a transport has learnt about the paths to its peers. A client knows a peer by its address, and a server by the
// GID that the peer offers. Any thread may call it, and each call may throw std::bad_alloc.
class PathHistory {
 public:
  // If `spreads`, each peer's connections take the equally good devices in turn.
  explicit PathHistory(bool spreads) : spreads_(spreads) {}

  enum class FailedPaths : std::uint8_t { last, last_of_equals };

  // Takes the candidates in the order of their devices, and returns them in the order in which to try them.
  Candidates order(const std::string& peer, Candidates candidates, FailedPaths failed_paths = FailedPaths::last);
  // A path that has failed comes last for 10 s. Each further failure doubles that time, up to 160 s.
  void note_failure(const std::string& peer, PathId path, PathFailure failure);
  void note_success(const std::string& peer, PathId path);

  // Whether the server's latest hello had kPathSearch.
  bool has_search(const std::string& peer) const;
  void set_search(const std::string& peer, bool has_search);

 private:
  using Clock = std::chrono::steady_clock;

  struct Failure {
    bool is_recent() const { return Clock::now() < at + penalty; }

    PathFailure kind = PathFailure::error;
    Clock::time_point at;
    std::chrono::seconds penalty{};
  };
  struct Peer {
    std::map<PathId, Failure> failures;
    std::size_t turn = 0;
    bool has_search = false;
  };

  static void repeat(Failure& failure, PathFailure kind);
  Peer& peer_named(const std::string& name);

  const bool spreads_;
  mutable std::mutex mutex_;
  std::unordered_map<std::string, Peer> peers_;
  // By device: a silence towards any peer. It only decides between paths that are otherwise equal.
  std::map<std::uint64_t, Failure> silences_;
  std::size_t peers_seen_ = 0;
};

}  // namespace cqpoll::detail
