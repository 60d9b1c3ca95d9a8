#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "transport/setup/device_set.h"

namespace cqpoll::detail {

// Decides which path a client offers next, how long it waits for each, and when it settles for TCP or an error.
// docs/devices.md gives the rules. The client's handshake owns it, and calls it on one thread at a time.
class PathSearch {
 public:
  // `wanted_device` is ConnectOptions::device. The timeout is that of the whole handshake, which begins now.
  PathSearch(DeviceSet& devices, std::string peer, std::string wanted_device, std::chrono::milliseconds timeout);
  ~PathSearch();
  void set_destination(const Destination& destination) { destination_ = destination; }
  // Leaves only this candidate.
  void restrict_to(const Candidate& candidate);

  // False if next() would return null without looking at a device.
  bool may_find_more() const { return !queue_.empty() || !providers_.empty() || has_other_path(); }
  // Returns null if no candidate, or no time, is left. It blocks.
  const Candidate* next();
  // These two describe the candidate that next() has returned, for the hello.
  PathNote note() const;
  std::optional<BackendCode> other_backend() const;

  // Call it for each hello of the server.
  void on_reply(const Hello& reply);
  // The server has no device of the current candidate's back end.
  void on_backend_lacking();
  // Returns nothing if the probe may take until the handshake's deadline.
  std::optional<std::chrono::milliseconds> start_probe();
  // The current candidate has failed.
  void on_failure(PathFailure failure, const Error& reason);
  // The current candidate's device could not make a link.
  void on_device_failure(const Error& reason);

  // Why nothing was found. The code is that of the first failure.
  Error failure() const;

 private:
  using Clock = std::chrono::steady_clock;
  enum class Server : std::uint8_t { unknown, has_search, has_no_search };

  bool may_use_tcp() const { return devices_.in_band_provider() != nullptr && server_takes_tcp_; }
  bool expects_search() const;
  Clock::time_point end_of_search() const;
  bool has_other_path() const;
  bool refill();
  void load(const Provider& provider);
  Candidates::iterator default_candidate();
  void note_reason(const Error& reason);

  DeviceSet& devices_;
  const std::string peer_;
  const std::string wanted_device_;
  const std::chrono::milliseconds timeout_;
  const std::chrono::milliseconds short_probe_;
  const Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> end_of_probing_;  // if TCP is allowed; it is set at the first probe
  Destination destination_;

  Providers providers_;           // those that have not been looked at
  Providers after_tcp_;           // they are looked at only if the server takes no TCP
  Candidates queue_;              // in the order in which they are tried
  Candidates silent_in_history_;  // towards earlier connections; they wait until the providers are used up
  Candidates to_probe_again_;     // they may get another, longer probe
  std::vector<PathId> listed_;    // the latest provider's candidates, in the order of their devices
  std::optional<Candidate> current_;
  bool is_provisional_ = false;
  int growth_ = 1;  // of the short probe; it is 1 in the first round
  unsigned replies_ = 0;

  Server server_ = Server::unknown;
  bool server_takes_tcp_ = true;
  bool server_has_other_ = false;

  std::error_code first_code_;
  std::vector<std::string> reasons_;
  std::vector<std::string> passed_over_;  // they are given only if nothing could be tried
};

}  // namespace cqpoll::detail
