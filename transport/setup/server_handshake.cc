#include "transport/setup/server_handshake.h"

#include <algorithm>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

std::string names_of(const Providers& providers) {
  std::vector<std::string> names;
  for (const Provider* provider : providers) names.emplace_back(provider->is_in_band() ? "TCP" : provider->name());
  return joined(names, " and ");
}

}  // namespace

ServerHandshake::ServerHandshake(const std::shared_ptr<TransportCore>& core,
                                 std::shared_ptr<const ListenerState> listener, std::function<void()> on_half_open_end)
    : Handshake(core, core->next_shard(), Lane::Role::server),
      listener_(std::move(listener)),
      on_half_open_end_(std::move(on_half_open_end)) {}

void ServerHandshake::start(UninheritedFd socket, std::string bytes_read) noexcept {
  socket_ = std::move(socket);
  read_ahead_ = std::move(bytes_read);
  run([this] {
    peer_address_ = peer_address_of(socket_.get());
    start_deadline();
    read_hello();
  });
}

void ServerHandshake::start_deadline() {
  const std::chrono::milliseconds timeout = core_->options.peer_timeout;
  timer_ = core_->timers().start(timeout, [weak = weak_from_this(), timeout](std::error_code stopped) {
    if (stopped) return;
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (!self) return;
    const char* stage = self->awaits_hello() ? "no hello arrived" : "the server could not make a link";
    self->refuse(Error(Errc::timed_out, stage + (" within " + std::to_string(timeout.count()) + " ms")));
  });
}

void ServerHandshake::refuse(const Error& error) {
  if (is_half_open()) give_up(error);
}

void ServerHandshake::on_hello() {
  constexpr unsigned kMostHellos = 256;
  owes_reply_ = true;
  const bool is_first = ++hellos_read_ == 1;
  if (is_first) screen_client();
  if (hellos_read_ > kMostHellos) throw Error(Errc::protocol_error, "the client has offered more than 256 links");

  reply_ = own_hello(is_first ? listener_->options.data : "");
  if (!peer_.link) {
    const bool can_offer_one = is_first && both_search() && peer_.path.has(PathNote::has_other);
    reply_.path.set(PathNote::wants_another, can_offer_one && !takes_tcp());
    reply({});
    return;
  }
  run_blocking([this, destination = destination_of(socket_.get()), is_first] { answer_offer(destination, is_first); },
               [this](const Error& failure) { reply(failure); });
}

void ServerHandshake::on_link_rejected(char byte) {
  end_probe(PathFailure::silence);
  if (byte == kAnotherHello) {
    read_hello();
  } else {
    use_in_band_link("the client found that the RDMA path does not work " + path_);
  }
}

// Runs on a blocking thread, as do the next two.
void ServerHandshake::answer_offer(Destination destination, bool is_first) {
  DeviceSet& devices = core_->devices();
  const Provider& provider = devices.provider_of(peer_.link->backend);
  destination.link_address = peer_.link->address;
  try {
    make_link(provider, destination);
  } catch (const Error& error) {
    new_link_ = {};
    reply_.link.reset();
    reply_.why_no_link = error.what();
    if (error.code() == Errc::protocol_error) throw;
    if (!reply_.path.has(PathNote::wants_another)) ask_for_other_backend(provider, is_first);
    throw;
  }
}

// Once this side has a device of the offered back end, a failure leaves it to a searching client what to do next.
void ServerHandshake::make_link(const Provider& provider, const Destination& destination) {
  DeviceSet& devices = core_->devices();
  if (std::ranges::count(devices.allowed_providers(), &provider) == 0) {
    throw Error(Errc::refused, "it is set to use " + names_of(devices.allowed_providers()) + " only");
  }
  std::vector<std::string> reasons;
  Candidates candidates = devices.candidates(provider, destination, reasons);
  if (candidates.empty()) {
    std::vector<std::string> repeated;
    if (!devices.can_use(provider, repeated)) throw no_usable_device(reasons);
  }
  PathNote& note = reply_.path;
  const auto is = [this](PathNote::Flag flag) { return both_search() && peer_.path.has(flag); };
  note.set(PathNote::wants_another, both_search());
  if (is(PathNote::provisional)) return;
  note.set(PathNote::mismatch, candidates.empty());
  if (candidates.empty()) throw Error(Errc::refused, joined(reasons, "; "));

  if (is(PathNote::is_trial)) {
    if (peer_.path.trial >= candidates.size()) throw Error(Errc::refused, "it has no further path");
    note.set(PathNote::has_other, peer_.path.trial + 1U < candidates.size());
    candidates = {candidates[peer_.path.trial]};
  } else {
    name_in_history_ = provider.describe(destination.link_address);
    candidates = devices.history().order(name_in_history_, std::move(candidates));
  }

  Error failure;
  for (auto each = candidates.begin(); each != candidates.end() && !reply_.link;) {
    const Candidate candidate = *each++;
    try {
      offer_link(reply_, candidate);
      note.set(PathNote::has_other, each != candidates.end() && !each->recent_failure);
    } catch (const Error& error) {
      if (!failure) failure = error;
      each = std::find_if(each, candidates.end(),
                          [&](const Candidate& other) { return other.device != candidate.device; });
    }
  }
  if (!reply_.link) throw Error(failure);
  try {
    connect_link(destination.link_address);
  } catch (const Error& error) {
    if (!is(PathNote::is_trial))
      devices.history().note_failure(name_in_history_, new_link_.candidate.id(), PathFailure::error);
    throw Error(error.code(), describe_path() + ": " + error.what());
  }
  note.flags &= PathNote::has_other;
}

// The server may ask once for the back end that the client has named. If it would otherwise have to refuse, it lets a
// searching client go through all that it has.
void ServerHandshake::ask_for_other_backend(const Provider& lacking, bool is_first) {
  DeviceSet& devices = core_->devices();
  const bool may_name = is_first && peer_.other_backend;
  const bool may_search = both_search() && peer_.path.has(PathNote::has_other) && !both_take_tcp();
  std::vector<std::string> reasons;
  for (const Provider* other : devices.allowed_providers()) {
    const bool is_named = may_name && other->code() == peer_.other_backend;
    if (other == &lacking || other->is_in_band() || !(is_named || may_search) || !devices.can_use(*other, reasons))
      continue;
    if (is_named) reply_.other_backend = peer_.other_backend;
    if (!is_named) reply_.path.flags = PathNote::wants_another | PathNote::mismatch;
    return;
  }
}

void ServerHandshake::reply(const Error& link_failure) {
  if (link_failure.code() == Errc::protocol_error) throw Error(link_failure);
  if (link_failure && reply_.why_no_link.empty()) throw Error(link_failure);  // it ran out of memory
  if (link_failure) {
    const std::string backend(core_->devices().provider_of(peer_.link->backend).name());
    link_failure_ = Error(link_failure.code(), "the server cannot use " + backend + ": " + link_failure.what());
  }

  if (reply_.link) {
    accept_offered_link();
  } else if (reply_.other_backend || reply_.path.has(PathNote::wants_another)) {
    write(encode(reply_));
    owes_reply_ = false;
    read_hello();
  } else if (both_take_tcp()) {
    accept_in_band();
  } else if (link_failure && !takes_tcp()) {
    throw Error(link_failure_);
  } else if (peer_.link) {
    throw Error(Errc::refused, "the client requires RDMA of a kind that the server cannot use: " + reply_.why_no_link);
  } else {
    throw Error(Errc::refused, "the server requires RDMA, which the client cannot use: " + quoted(peer_.why_no_link));
  }
}

void ServerHandshake::screen_client() {
  if (!listener_->is_open.load()) throw Error(Errc::refused, "the listener is closed");
  if (const auto& screen = listener_->options.screen) {
    if (const std::optional<std::string> reason = screen(peer_address_, peer_.data))
      throw Error(Errc::refused, *reason);
  }
}

void ServerHandshake::accept_in_band() {
  const Hello hello = std::exchange(reply_, {});
  std::string reason = peer_.link ? hello.why_no_link : "the peer says: " + quoted(peer_.why_no_link);
  if (!peer_.link && link_failure_) reason = link_failure_.what();
  if (!peer_.link && !path_.empty()) reason = "the client found that the RDMA path does not work " + path_;
  write(encode(hello));
  make_endpoint();
  use_in_band_link(prefers_tcp() ? "" : reason);
}

// The client sends its first packet as soon as it has the reply. So the reply waits until the data poller has the lane.
void ServerHandshake::accept_offered_link() {
  make_endpoint();
  const bool has_other = reply_.path.has(PathNote::has_other) || peer_.path.has(PathNote::has_other);
  const auto send_reply = [weak = weak_from_this(), bytes = encode(std::exchange(reply_, {}))] {
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self && self->socket_) self->run([&] { self->write(bytes); });
  };
  use_offered_link({.has_alternative = both_take_tcp() || (both_search() && has_other)},
                   [background = core_->background, send_reply] { background.post(send_reply); });
}

// The endpoint of an earlier link takes the next link too.
void ServerHandshake::make_endpoint() {
  owes_reply_ = false;
  if (!is_half_open()) return;
  const auto endpoint = make_guarded<Endpoint>(core_, shard_, peer_address_, Handlers{}, end_half_open());
  const bool is_posted = endpoint->post([channel = shared_from_this(), timeout = core_->options.peer_timeout](
                                            Endpoint& self) { self.start(channel, timeout); });
  if (!is_posted) throw Error(Errc::stopped, "the server's poller has stopped");
  endpoint_ = endpoint;
}

// Returns the listener, which this object does not need any longer.
std::shared_ptr<const ListenerState> ServerHandshake::end_half_open() {
  timer_ = {};
  link_failure_ = {};
  const std::function<void()> on_half_open_end = std::exchange(on_half_open_end_, nullptr);
  on_half_open_end();
  return std::move(listener_);
}

void ServerHandshake::send_refusal(const Error& error) const {
  const std::string refusal = encode_refusal(error.what());
  ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// A client that leaves because this side could make no link for it has in effect been refused.
void ServerHandshake::give_up(const Error& cause) noexcept {
  if (!is_half_open()) {
    if (owes_reply_) unless_out_of_memory([&] { send_refusal(cause); });
    Handshake::give_up(cause);
    return;
  }
  const Error error = cause.code() == Errc::peer_lost && link_failure_ ? link_failure_ : cause;
  const std::shared_ptr<Handshake> self = weak_from_this().lock();  // ending the watch would destroy this object
  const bool is_foreign = hellos_read_ == 0 && !reader_.has_magic();
  const std::shared_ptr<const ListenerState> listener = end_half_open();
  unless_out_of_memory([&] {
    if (is_foreign && listener->is_open.load() && listener->options.on_foreign) {
      std::string bytes_read = reader_.received() + read_ahead_;
      core_->watcher().unwatch(socket_.get());
      listener->options.on_foreign({socket_.release(), std::move(bytes_read)});
      return;
    }
    // A client that says nothing and leaves is a port scan or a health check, and not worth a line in the log.
    if (error.code() != Errc::peer_lost) {
      core_->registry.note_refusal(error);
      log_traffic_warning("refused " + peer_address_ + ": " + error.what());
    }
    send_refusal(error);
  });
  hang_up();
}

}  // namespace cqpoll::detail
