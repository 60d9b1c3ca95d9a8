#include "transport/setup/client_handshake.h"

#include <utility>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

constexpr const char* kServerHasNoShm = "it offers shm, which the server's release does not have";

Error not_offered() { return {Errc::protocol_error, "the peer chose a back end that was not offered"}; }

}  // namespace

ClientHandshake::ClientHandshake(const std::shared_ptr<TransportCore>& core, Target target,
                                 const ConnectOptions& options, std::shared_ptr<const PathTrial> trial)
    : ConnectingHandshake(core, std::move(target), options, nullptr),
      trial_(std::move(trial)),
      search_(std::make_unique<PathSearch>(core_->devices(), peer_address_, options.device, timeout_)) {
  const DeviceSet& devices = core_->devices();
  if (devices.spreads() && core_->options.max_rails > 1 && options.device.empty() && !trial_) {
    features_ |= kFailover | (devices.nics().has_several() ? kSeveralNics : 0);
  }
  features_ |= Features{options.features} << kFirstApplicationFeature;
  hello_ = own_hello(options.data);
  if (!trial_) name_in_history_ = peer_address_;
}

// A silent server is given up only for one that accepts, because it may just be slow.
void ClientHandshake::on_dialed_again(UninheritedFd socket, const Error& error) {
  if (error) return;
  core_->watcher().unwatch(socket_.get());
  socket_ = std::move(socket);
  reader_.reset();
  send_hello();
}

void ClientHandshake::on_connected() {
  search_->set_destination(destination_of(socket_.get()));
  if (trial_) search_->restrict_to(trial_->own);
  make_hello();
}

void ClientHandshake::make_hello() {
  if (!search_->may_find_more()) {
    discard_new_link();
    offer_next_link();
    send_hello();
    return;
  }
  run_blocking([this] { offer_next_link(); },
               [this](const Error& failure) {
                 if (failure) throw Error(failure);
                 send_hello();
               });
}

// With no link left to offer, the hello asks for TCP. It throws Error if that cannot be had.
void ClientHandshake::offer_next_link() {
  new_link_ = {};
  while (const Candidate* candidate = search_->next()) {
    try {
      hello_.path = search_->note();
      offer_link(hello_, *candidate);
      hello_.other_backend = search_->other_backend();
      // Only a server that does not know the back end reads this.
      if (candidate->device->provider().is_local()) hello_.why_no_link = kServerHasNoShm;
      if (trial_) hello_.path = {PathNote::is_trial, trial_->peer_path, hello_.path.name};
      return;
    } catch (const Error& error) {
      search_->on_device_failure(error);
    }
  }
  const bool has_heard_from_server = peer_.window != 0;
  if (!takes_tcp() || (has_heard_from_server && !peer_.takes_tcp)) throw search_->failure();
  hello_.path = {};
  hello_.path.set_if(PathNote::has_other, search_->note().has(PathNote::has_other));
  hello_.why_no_link = search_->failure().what();
}

// A server that accepts the socket and then says nothing gets only its share of the time before the next is tried.
void ClientHandshake::send_hello() {
  std::string bytes(std::exchange(server_awaits_probe_, false) ? 1 : 0, kAnotherHello);
  write(bytes += encode(hello_));
  if (dialer_ && dialer_->addresses_left() != 0) {
    const auto share = timeout_ / static_cast<std::int64_t>(2 * (dialer_->addresses_left() + 1));
    run_after(share, [this] { dial(); });
  }
  read_hello();
}

void ClientHandshake::on_opened() noexcept {
  search_.reset();
  Handshake::on_opened();
}

void ClientHandshake::on_hello() {
  timer_ = {};
  if (dialer_) std::exchange(dialer_, nullptr)->cancel();
  search_->on_reply(peer_);
  if (trial_ && new_link_.link) trial_->on_reply(peer_, describe_own_end());
  if (peer_.link) {
    hello_ = own_hello({});
    probe_offered_link();
  } else {
    on_no_link();
  }
}

void ClientHandshake::on_no_link() {
  const Hello sent = std::exchange(hello_, own_hello({}));
  const bool wants_another = has_path_search() && peer_.path.has(PathNote::wants_another);
  if (sent.link && !peer_.why_no_link.empty()) {
    const Error reason(Errc::refused,
                       "from " + describe_own_end() + ": the peer says: " + in_quotes(peer_.why_no_link));
    if (trial_) throw Error(reason);
    if (wants_another) {
      note_failure(peer_.path.has(PathNote::mismatch) ? PathFailure::mismatch : PathFailure::error, reason);
    } else {
      search_->on_failure(PathFailure::mismatch, reason);
    }
  }
  if (sent.link && !sent.why_no_link.empty() && !has_path_search()) {
    search_->on_failure(PathFailure::mismatch, {Errc::refused, "the server's release does not have shm"});
  }
  if (peer_.other_backend) search_->on_backend_lacking();

  if (wants_another ? sent.link || sent.path.has(PathNote::has_other)
                    : peer_.other_backend && peer_.other_backend == sent.other_backend) {
    make_hello();
  } else if (wants_another || !both_take_tcp()) {
    throw not_offered();
  } else {
    use_in_band_link(prefers_tcp() ? "" : search_->failure().what());
    search_.reset();
  }
}

void ClientHandshake::probe_offered_link() {
  if (!new_link_.link || new_link_.candidate.device->provider().code() != peer_.link->backend) throw not_offered();
  run_blocking([this] { connect_link(peer_.link->address); }, [this](const Error& error) { on_link_connected(error); });
}

void ClientHandshake::on_link_connected(const Error& error) {
  server_awaits_probe_ = true;
  if (error.code() == Errc::protocol_error) throw Error(error);
  if (error) {
    note_path();
    try_another_link(PathFailure::error, error);
    return;
  }
  use_offered_link({.has_alternative = !trial_ && (both_take_tcp() || has_path_search()),
                    .pads_probe = trial_ && trial_->is_large && has_path_search()});

  if (const std::optional<std::chrono::milliseconds> probe_time = search_->start_probe()) limit_probe(*probe_time);
}

void ClientHandshake::on_probe_failure(const Error& cause) noexcept {
  if (!socket_) return;
  run([&] {
    timer_ = {};
    const PathFailure failure = cause.code() == Errc::device_failure ? PathFailure::error : PathFailure::silence;
    note_probe_failure(failure);
    try_another_link(failure, cause);
  });
}

void ClientHandshake::note_failure(PathFailure failure, const Error& reason) {
  if (new_link_.link && !trial_)
    core_->devices().history().note_failure(peer_address_, new_link_.candidate.id(), failure);
  search_->on_failure(failure, reason);
}

// A server without the search can only be told to fall back.
void ClientHandshake::try_another_link(PathFailure failure, const Error& cause) {
  note_failure(failure, {cause.code(), describe_broken_path() + ": " + cause.what()});
  if (has_path_search() && !trial_) {
    make_hello();
    return;
  }
  if (!both_take_tcp()) throw search_->failure();
  write({&kFallBack, 1});
  use_in_band_link(search_->failure().what());
  search_.reset();
}

}  // namespace cqpoll::detail
