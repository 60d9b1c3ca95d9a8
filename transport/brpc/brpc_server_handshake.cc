#include "transport/brpc/brpc_server_handshake.h"

#include <sys/epoll.h>

#include "transport/brpc/brpc_link.h"

namespace cqpoll::detail {

std::shared_ptr<AcceptingHandshake> BrpcServerHandshake::make_if_brpc(const std::shared_ptr<TransportCore>& core,
                                                                      Origin origin, std::string_view first_bytes) {
  if (!BrpcHelloReader::may_begin_with(first_bytes)) return nullptr;
  return std::make_shared<BrpcServerHandshake>(core, std::move(origin));
}

BrpcServerHandshake::BrpcServerHandshake(const std::shared_ptr<TransportCore>& core, Origin origin)
    : AcceptingHandshake(core, std::move(origin), &brpc_wire()) {
  peer_ = translate_no_offer();
}

void BrpcServerHandshake::read_first_bytes() {
  while (first_bytes_.bytes_wanted() != 0) {
    const std::string bytes = read_some(first_bytes_.bytes_wanted(), [this] { read_first_bytes(); });
    if (bytes.empty()) return;
    first_bytes_.feed(bytes);
  }
  screen_client();
  have_kernel_watch_peer(socket_.get(), core_->options.peer_timeout);
  if (first_bytes_.begins_frame()) {
    read_ahead_.insert(0, first_bytes_.received());
    accept_in_band("the brpc client has not asked for RDMA");
  } else {
    on_hello();
  }
}

std::optional<std::string> BrpcServerHandshake::foreign_bytes() const {
  return first_bytes_.has_magic() ? std::nullopt : std::optional(first_bytes_.received());
}

void BrpcServerHandshake::on_hello() {
  if (!read_ahead_.empty()) throw Error(Errc::protocol_error, "the peer sent stray bytes after its brpc hello");
  offered_ = first_bytes_.hello();
  reply_.version = offered_.version;
  owes_reply_ = true;
  run_blocking([this, destination = destination_of(socket_.get())] { answer_offer(destination); },
               [this](const Error& failure) { reply(failure); });
}

// This and the next run on a blocking thread. This one leaves a connected link in the reply, or throws Error.
void BrpcServerHandshake::answer_offer(Destination destination) {
  if (!offered_.offer)
    throw Error(Errc::refused, "the client's hello has a version or a size that brpc does not allow");
  DeviceSet& devices = core_->devices();
  const Provider& verbs = provider_for_brpc(devices);
  std::vector<std::string> reasons;
  for (const LinkLayer layer : {LinkLayer::infiniband, LinkLayer::ethernet}) {
    if (layer == LinkLayer::infiniband && offered_.offer->lid == 0) continue;
    const Hello translated = translate(*offered_.offer, verbs, layer);
    peer_.buffer_size = translated.buffer_size;
    peer_.link = translated.link;
    destination.link_address = peer_.link->address;
    client_in_history_ = verbs.describe(peer_.link->address);
    const Candidates candidates = devices.history().order(
        client_in_history_, devices.candidates(verbs, destination, reasons), PathHistory::FailedPaths::last_of_equals);
    if (std::ranges::any_of(candidates, [&](const Candidate& each) { return try_path(each, reasons); })) return;
  }
  throw no_usable_device(reasons);
}

bool BrpcServerHandshake::try_path(const Candidate& candidate, std::vector<std::string>& reasons) try {
  path_tried_ = candidate.id();
  new_link_ = DeviceSet::make_unframed_link(candidate, shard_.index(), shard_.poller());
  const BrpcHello::Offer offer = offer_of(*new_link_.link, core_->options);
  connect_link(peer_.link->address);
  reply_.offer = offer;
  return true;
} catch (const Error& error) {
  new_link_ = {};
  if (std::ranges::count(reasons, error.what()) == 0) reasons.emplace_back(error.what());
  return false;
}

// brpc never retries on RNR, so the reply waits until the data poller has the lane, and has posted all its receives.
void BrpcServerHandshake::reply(const Error& link_failure) {
  if (link_failure) {
    why_no_link_ = std::string("the server cannot use verbs: ") + link_failure.what();
    discard_new_link();
    write(encode(reply_));
    owes_reply_ = false;
    awaits_hello_since_ = std::chrono::steady_clock::now();
    read_word();
    return;
  }
  make_endpoint();
  const auto send_reply = [this, weak = weak_from_this()] {
    if (const auto self = weak.lock()) run([this] { write(encode(reply_)); });
  };
  Lane::Config config = windows_for(*reply_.offer, *offered_.offer);
  config.has_alternative = takes_tcp();
  use_offered_link(config, [background = core_->background, send_reply] { background.post(send_reply); });
  run_when(EPOLLIN, [this] { read_word(); });
}

void BrpcServerHandshake::read_word() {
  while (word_.size() != kBrpcWordBytes) {
    const std::string bytes = read_some(kBrpcWordBytes - word_.size(), [this] { read_word(); });
    if (bytes.empty()) return;
    word_ += bytes;
  }
  if (!says_rdma(word_)) {
    if (reply_.offer) core_->devices().history().note_failure(client_in_history_, path_tried_, PathFailure::silence);
    accept_in_band(reply_.offer ? "the client found that " + describe_broken_path() : why_no_link_);
    return;
  }
  if (!reply_.offer) throw Error(Errc::protocol_error, "the client insists on RDMA, but " + why_no_link_);
  watch_for_hang_up();
  if (const auto endpoint = endpoint_.lock()) endpoint->post_until_stopped(std::mem_fn(&Endpoint::open_unframed_lane));
}

void BrpcServerHandshake::accept_in_band(const std::string& reason) {
  if (!takes_tcp()) throw Error(Errc::refused, "the server does not allow TCP, and " + reason);
  make_endpoint();
  use_in_band_link(prefers_tcp() ? "" : reason);
}

}  // namespace cqpoll::detail
