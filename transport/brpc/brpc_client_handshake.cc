#include "transport/brpc/brpc_client_handshake.h"

#include <utility>

#include "transport/brpc/brpc_link.h"

namespace cqpoll::detail {

BrpcClientHandshake::BrpcClientHandshake(const std::shared_ptr<TransportCore>& core, Target target,
                                         const ConnectOptions& options)
    : ConnectingHandshake(core, std::move(target), options, &brpc_wire()), wanted_device_(options.device) {
  if (socket_)
    throw Error(Errc::invalid_option, "brpc's wire may have to dial twice, so give it an address and not a socket");
  if (!options.data.empty())
    throw Error(Errc::invalid_option, "brpc's wire has no place for a hello's data; use a call's metadata");
  if (!takes_tcp()) provider_for_brpc(core_->devices());
  name_in_history_ = peer_address_;
  peer_ = translate_no_offer();
}

void BrpcClientHandshake::on_connected() {
  have_kernel_watch_peer(socket_.get(), core_->options.peer_timeout);
  ::getpeername(socket_.get(), server_.get(), &server_.size);
  if (prefers_tcp()) {
    use_in_band_link("");
    return;
  }
  run_blocking([this, destination = destination_of(socket_.get())] { make_offer(destination); },
               [this](const Error& failure) { on_offer_made(failure); });
}

// Runs on a blocking thread. A path that has failed comes last, so the next connection tries another.
void BrpcClientHandshake::make_offer(const Destination& destination) {
  DeviceSet& devices = core_->devices();
  std::vector<std::string> reasons;
  Candidates candidates = devices.candidates(provider_for_brpc(devices), destination, reasons);
  if (!wanted_device_.empty()) {
    std::erase_if(candidates, [this](const Candidate& each) { return !each.is_on(wanted_device_); });
    reasons.push_back("the connection may use only " + wanted_device_);
  }
  candidates = devices.history().order(name_in_history_, std::move(candidates));
  if (candidates.empty()) throw no_usable_device(reasons);
  new_link_ = DeviceSet::make_unframed_link(candidates.front(), shard_.index(), shard_.poller());
  own_offer_ = offer_of(*new_link_.link, core_->options);
}

void BrpcClientHandshake::on_offer_made(const Error& failure) {
  if (failure && !takes_tcp()) throw Error(failure);
  if (failure) {
    use_in_band_link(failure.what());
    return;
  }
  write(encode(BrpcHello{.offer = own_offer_}));
  if (takes_tcp()) {
    run_after(timeout_ / 4, [this] { fall_back({Errc::timed_out, "the server does not answer brpc's RDMA hello"}); });
  }
  read_reply();
}

void BrpcClientHandshake::read_reply() {
  try {
    while (reply_.bytes_wanted() != 0) {
      const std::string bytes = read_some(reply_.bytes_wanted(), [this] { read_reply(); });
      if (bytes.empty()) return;
      reply_.feed(bytes);
    }
    if (reply_.begins_frame()) throw Error(Errc::protocol_error, "it has sent a frame");
  } catch (const Error& error) {
    fall_back({error.code(), std::string("the server does not take brpc's RDMA hello: ") + error.what()});
    return;
  }
  on_hello();
}

void BrpcClientHandshake::on_hello() {
  timer_ = {};
  const std::optional<BrpcHello::Offer> offer = reply_.hello().offer;
  if (!offer) {
    write(encode_brpc_word(false));
    fall_back({Errc::refused, "the server declines RDMA; its log may say why"});
    return;
  }
  peer_offer_ = *offer;
  peer_ = translate(*offer, new_link_.candidate.device->provider(), link_layer_of(*new_link_.link));
  run_blocking([this] { connect_link(peer_.link->address); }, [this](const Error& error) { on_link_connected(error); });
}

void BrpcClientHandshake::on_link_connected(const Error& error) {
  if (error) {
    note_path();
    core_->devices().history().note_failure(name_in_history_, new_link_.candidate.id(), PathFailure::error);
    on_probe_failure(error);
    return;
  }
  Lane::Config config = windows_for(own_offer_, peer_offer_);
  config.has_alternative = takes_tcp();
  is_probing_ = true;
  use_offered_link(config);
  if (takes_tcp()) limit_probe(std::min<std::chrono::milliseconds>(timeout_ / 4, std::chrono::seconds(3)));
}

// Releases of brpc after 1.17 read the word and the QP's bytes into one buffer, and drop a client whose word does not
// come alone. So the word keeps a little distance from the probe and from the first request.
void BrpcClientHandshake::on_probe_acknowledged() noexcept {
  static constexpr std::chrono::milliseconds kDistance{2};
  const auto open_lane = [this] {
    if (const auto endpoint = endpoint_.lock())
      endpoint->post_until_stopped(std::mem_fn(&Endpoint::open_unframed_lane));
  };
  const auto say_rdma = [this, open_lane] {
    is_probing_ = false;
    write(encode_brpc_word(true));
    run_after(kDistance, open_lane);
  };
  if (is_probing_) run([&] { run_after(kDistance, say_rdma); });
}

// The probe's time may run out just after its acknowledgement, when the word has been written already.
void BrpcClientHandshake::on_probe_failure(const Error& cause) noexcept {
  run([&] {
    note_probe_failure(cause.code() == Errc::device_failure ? PathFailure::error : PathFailure::silence);
    if (std::exchange(is_probing_, false) || new_link_.link) write(encode_brpc_word(false));
    fall_back({cause.code(), describe_broken_path() + ": " + cause.what()});
  });
}

void BrpcClientHandshake::fall_back(const Error& cause) {
  if (!takes_tcp()) throw Error(cause);
  timer_ = {};
  fallback_reason_ = cause.what();
  core_->watcher().unwatch(socket_.get());
  dialer_ = std::make_shared<Dialer>(core_, std::vector{server_});
  dial();
}

void BrpcClientHandshake::on_dialed_again(UninheritedFd socket, const Error& error) {
  if (error) throw Error(error);
  socket_ = std::move(socket);
  have_kernel_watch_peer(socket_.get(), core_->options.peer_timeout);
  use_in_band_link(fallback_reason_);
}

}  // namespace cqpoll::detail
