#include "transport/setup/server_handshake.h"

#include "runtime/log.h"

namespace cqpoll::detail {

ServerHandshake::ServerHandshake(const std::shared_ptr<TransportCore>& core, Origin origin)
    : AcceptingHandshake(core, std::move(origin), nullptr) {
  features_ |= Features{listen_options().features} << kFirstApplicationFeature;
}

void ServerHandshake::on_hello() {
  owes_reply_ = true;
  const bool is_first = ++hellos_read_ == 1;
  if (is_first) screen_client();
  const bool has_several_nics =
      (peer_.features & kSeveralNics) != 0 || (is_first && core_->devices().nics().has_several());
  if (has_several_nics && core_->options.max_rails > 1) features_ |= kFailover;
  if (hellos_read_ > Hello::kMostInOneHandshake)
    throw Error(Errc::protocol_error, "the client has offered more than 256 links");

  // A client without the search keeps only the latest hello's data, and never sends a hello once it has been accepted.
  reply_ = own_hello(is_half_open() ? listen_options().data : "");
  reply_.features &= peer_.features;
  if (!peer_.link) {
    reply_.path.set_if(PathNote::wants_another, is_first && client_says(PathNote::has_other) && !takes_tcp());
    reply({});
    return;
  }
  run_blocking([this, destination = destination_of(socket_.get()), is_first] { answer_offer(destination, is_first); },
               [this](const Error& failure) { reply(failure); });
}

void ServerHandshake::on_link_rejected(char byte) {
  note_probe_failure(PathFailure::silence);
  if (byte == kAnotherHello) {
    read_hello();
  } else {
    use_in_band_link("the client found that " + describe_broken_path());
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
    awaits_hello_since_ = std::chrono::steady_clock::now();
    read_hello();
  } else if (both_take_tcp()) {
    accept_in_band();
  } else if (link_failure && !takes_tcp()) {
    throw Error(link_failure_);
  } else if (peer_.link) {
    const bool is_local = core_->devices().provider_of(peer_.link->backend).is_local();
    throw Error(Errc::refused, std::string("the client requires ") + (is_local ? "shm, which" : "RDMA of a kind that") +
                                   " the server cannot use: " + reply_.why_no_link);
  } else {
    const bool takes_rdma = std::ranges::any_of(core_->devices().allowed_providers(), &Provider::is_rdma);
    throw Error(Errc::refused, std::string("the server requires ") + (takes_rdma ? "RDMA" : "shm") +
                                   ", which the client cannot use: " + in_quotes(peer_.why_no_link));
  }
}

void ServerHandshake::accept_in_band() {
  const Hello hello = std::exchange(reply_, {});
  std::string reason = peer_.link ? hello.why_no_link : "the peer says: " + in_quotes(peer_.why_no_link);
  if (!peer_.link && link_failure_) reason = link_failure_.what();
  if (!peer_.link && !path_.empty()) reason = "the client found that " + describe_broken_path();
  write(encode(hello));
  if (is_half_open()) link_failure_ = {};
  make_endpoint();
  use_in_band_link(prefers_tcp() ? "" : reason);
}

// The client sends its first packet as soon as it has the reply. So the reply waits until the data poller has the lane.
void ServerHandshake::accept_offered_link() {
  if (is_half_open()) link_failure_ = {};
  make_endpoint();
  const bool has_other = reply_.path.has(PathNote::has_other) || peer_.path.has(PathNote::has_other);
  const auto send_reply = [weak = weak_from_this(), bytes = encode(std::exchange(reply_, {}))] {
    const auto self = std::static_pointer_cast<ServerHandshake>(weak.lock());
    if (self && self->socket_) self->run([&] { self->write(bytes); });
  };
  use_offered_link({.has_alternative = both_take_tcp() || (has_path_search() && has_other)},
                   [background = core_->background, send_reply] { background.post(send_reply); });
}

std::optional<std::string> ServerHandshake::foreign_bytes() const {
  return hellos_read_ == 0 && !reader_.has_magic() ? std::optional(reader_.received()) : std::nullopt;
}

void ServerHandshake::send_refusal(const Error& error) const {
  const std::string refusal = encode_refusal(error.what());
  ::send(socket_.get(), refusal.data(), refusal.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

// A client that leaves because this side could make no link for it has in effect been refused.
void ServerHandshake::give_up(const Error& cause) noexcept {
  const bool is_for_want_of_link = is_half_open() && cause.code() == Errc::peer_lost && link_failure_;
  AcceptingHandshake::give_up(is_for_want_of_link ? Error(link_failure_) : cause);
}

}  // namespace cqpoll::detail
