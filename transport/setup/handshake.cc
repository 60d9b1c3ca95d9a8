#include "transport/setup/handshake.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>

#include "runtime/log.h"

namespace cqpoll::detail {
namespace {

constexpr std::size_t kLongestWhy = 256;

Error hung_up(const ForeignWire* foreign_wire) {
  const char* question = foreign_wire == nullptr ? "; is it a cqpoll program?" : "";
  return {Errc::peer_lost, std::string("the peer hung up during the handshake") + question};
}

Error stray_bytes() { return {Errc::protocol_error, "the peer sent stray bytes after its hello"}; }

}  // namespace

Handshake::Handshake(std::shared_ptr<TransportCore> core, Shard& shard, Lane::Role role,
                     const ForeignWire* foreign_wire)
    : core_(std::move(core)),
      shard_(shard),
      foreign_wire_(foreign_wire),
      reader_(core_->devices().known_codes()),
      role_(role) {}

void Handshake::run_blocking(std::function<void()> work, std::function<void(const Error&)> next) {
  core_->watcher().unwatch(socket_.get());
  auto job = [self = share(), work = std::move(work), next = std::move(next)]() mutable {
    if (self->has_hung_up_.load()) return;
    const Error error = error_of(work);
    const PollerHandle background = self->core_->background;
    background.post([self = std::move(self), next = std::move(next), error] { self->run([&] { next(error); }); });
  };
  if (const std::error_code refusal = core_->blocking().post(std::move(job)))
    throw Error(refusal, "the runtime has stopped");
}

void Handshake::discard_new_link() noexcept {
  DeviceSet::NewLink unused = std::exchange(new_link_, {});
  if (unused.link) unless_out_of_memory([&] { core_->blocking().destroy(std::move(unused.link)); });
}

void Handshake::run_when(std::uint32_t events, std::function<void()> step) {
  core_->watcher().watch(socket_.get(), events, [self = share(), step = std::move(step)] { self->run(step); });
}

void Handshake::run_after(std::chrono::nanoseconds delay, std::function<void()> step) {
  timer_ = core_->timers().start(delay, [weak = weak_from_this(), step = std::move(step)](std::error_code stopped) {
    if (const auto self = weak.lock(); self && !stopped) self->run(step);
  });
}

std::string Handshake::read_some(std::size_t most, const std::function<void()>& retry) {
  std::string bytes = read_ahead_.substr(0, most);
  read_ahead_.erase(0, bytes.size());
  if (!bytes.empty()) return bytes;
  bytes.resize(most);
  const ssize_t count = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) {
    run_when(EPOLLIN, retry);
    return {};
  }
  if (count <= 0) throw hung_up(foreign_wire_);
  bytes.resize(static_cast<std::size_t>(count));
  return bytes;
}

void Handshake::read_hello() {
  std::optional<Hello> hello;
  while (!hello) {
    const std::string bytes = read_some(reader_.bytes_wanted(), [this] { read_hello(); });
    if (bytes.empty()) return;
    hello = reader_.feed(bytes);
  }
  if (!read_ahead_.empty()) throw stray_bytes();
  if (std::exchange(has_read_hello_, true)) {
    hello->data = std::move(peer_.data);
    hello->features = peer_.features;
  }
  peer_ = std::move(*hello);
  reader_.reset();
  on_hello();
}

// Everything that a handshake writes is far smaller than an idle socket's buffer, so it is taken whole or not at all.
void Handshake::write(std::string_view bytes) {
  const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count != std::ssize(bytes)) throw hung_up(foreign_wire_);
}

Hello Handshake::own_hello(const std::string& data) const {
  const TransportOptions& options = core_->options;
  return {.window = static_cast<std::uint16_t>(options.rq_size),
          .buffer_size = static_cast<std::uint32_t>(options.buffer_size),
          .max_message_size = options.max_message_size,
          .features = features_,
          .takes_tcp = takes_tcp(),
          .data = data};
}

void Handshake::offer_link(Hello& hello, const Candidate& candidate) {
  new_link_ = DeviceSet::make_link(candidate, shard_.index(), shard_.poller());
  hello.link = {*candidate.device->provider().code(), candidate.device->id(), new_link_.link->local_address()};
  hello.path.name = candidate.name();
}

std::string Handshake::describe_own_end() const {
  const Candidate& own = new_link_.candidate;
  return own.name() + " (" + own.device->provider().describe(new_link_.link->local_address()) + ")";
}

std::string Handshake::describe_path() const {
  return "from " + describe_own_end() + " to " + (peer_.path.name.empty() ? "the peer" : in_quotes(peer_.path.name)) +
         " (" + new_link_.candidate.device->provider().describe(peer_.link->address) + ")";
}

void Handshake::note_path() {
  path_ = describe_path();
  is_path_local_ = new_link_.candidate.device->provider().is_local();
}

std::string Handshake::describe_broken_path() const {
  return (is_path_local_ ? "shared memory does not work " : "the RDMA path does not work ") + path_;
}

void Handshake::connect_link(std::string_view peer_address) {
  new_link_.link->connect({peer_address, peer_.buffer_size, socket_, std::exchange(read_ahead_, {})});
}

void Handshake::watch_for_hang_up() {
  run_when(EPOLLIN, [this] { read_after_hello(); });
}

void Handshake::use_offered_link(Lane::Config config, std::function<void()> then) {
  watch_for_hang_up();
  note_path();
  if (!name_in_history_.empty()) probe_ = {new_link_.candidate.id(), std::chrono::steady_clock::now()};
  hand_over_link(config, {.local_address = local_address_of(socket_.get())}, std::move(then));
}

void Handshake::use_in_band_link(const std::string& fallback_reason) {
  discard_new_link();
  core_->watcher().unwatch(socket_.get());
  DeviceSet& devices = core_->devices();
  std::vector<std::string> no_reasons;
  const Candidate tcp = devices.candidates(*devices.in_band_provider(), {}, no_reasons).at(0);
  new_link_ = foreign_wire_ != nullptr ? DeviceSet::make_unframed_link(tcp, shard_.index(), shard_.poller())
                                       : DeviceSet::make_link(tcp, shard_.index(), shard_.poller());
  ConnectionInfo info{.fallback_reason = fallback_reason, .local_address = local_address_of(socket_.get())};
  connect_link({});  // which takes the socket
  path_.clear();
  hand_over_link({.max_window = 1, .peer_window = 1, .is_in_band = true}, std::move(info), {});
}

void Handshake::hand_over_link(Lane::Config config, ConnectionInfo info, std::function<void()> then) {
  auto [link, candidate] = std::exchange(new_link_, {});
  const Device& device = *candidate.device;
  uses_device_ = !config.is_in_band;
  config.role = role_;
  config.is_unframed = foreign_wire_ != nullptr;
  if (!config.is_unframed) {
    config.max_window = static_cast<std::uint32_t>(core_->options.rq_size);
    config.peer_window = peer_.window;
  }
  config.own_device = device.id();
  config.peer_device = peer_.link && uses_device_ ? peer_.link->device_id : 0;
  const Features features = peer_.features & features_;
  config.path_number = static_cast<std::uint16_t>(candidate.path.number);
  config.takes_notes = (features & kBulk) != 0 && device.provider().is_rdma();
  config.has_failover = config.takes_notes && (features & kFailover) != 0;
  info.backend = device.provider().name();
  info.device = device.name();
  info.peer_data = peer_.data;
  info.max_message_size = std::min(core_->options.max_message_size, peer_.max_message_size);
  info.path = path_;
  info.features = static_cast<std::uint32_t>(features >> kFirstApplicationFeature);
  info.wire = foreign_wire_ != nullptr ? foreign_wire_->name : Wire::cqpoll;
  ConnectionTerms terms{std::move(info), features};
  auto attach = [lane = make_guarded<Lane>(std::move(link), config), terms = std::move(terms),
                 then = std::move(then)](Endpoint& self) mutable {
    self.attach_lane(std::move(lane), std::move(terms));
    if (then) then();
  };
  const std::shared_ptr<Endpoint> endpoint = endpoint_.lock();
  if (!endpoint || !endpoint->post_until_stopped(std::move(attach)))
    throw Error(Errc::stopped, "the connection's poller has stopped");
}

void Handshake::note_probe_failure(PathFailure failure) {
  if (const auto probe = std::exchange(probe_, std::nullopt)) {
    core_->devices().history().note_failure(name_in_history_, probe->path, failure);
  }
}

void Handshake::on_opened() noexcept {
  timer_ = {};
  path_ = std::string();
  if (const auto probe = std::exchange(probe_, std::nullopt)) {
    core_->devices().history().note_success(name_in_history_, probe->path);
  }
}

void Handshake::on_link_rejected(char /*byte*/) { throw stray_bytes(); }

void Handshake::read_after_hello() {
  char byte = 0;
  const ssize_t count = ::recv(socket_.get(), &byte, 1, MSG_DONTWAIT);
  if (count < 0 && errno == EAGAIN) return;
  const bool has_given_up = count > 0 && byte == kGivesUp && has_path_search();
  if (count > 0 && !has_given_up) {
    const bool is_agreed = (byte == kFallBack && both_take_tcp()) || (byte == kAnotherHello && has_path_search());
    if (!is_agreed) throw stray_bytes();
    on_link_rejected(byte);
    return;
  }
  const std::shared_ptr<Endpoint> endpoint = endpoint_.lock();
  if (endpoint && has_given_up) {
    std::string reason(kLongestWhy, '\0');
    reason.resize(static_cast<std::size_t>(
        std::max<ssize_t>(::recv(socket_.get(), reason.data(), reason.size(), MSG_DONTWAIT), 0)));
    endpoint->post_until_stopped([reason](Endpoint& self) { self.on_peer_giving_up(reason); });
  }
  hang_up();
  if (endpoint) endpoint->request(Request::hang_up);
}

// The peer knows the path, which is at the end of the text. All of it goes in one segment, so one read takes it.
void Handshake::say_why(const Error& outcome) noexcept {
  if (!socket_ || !uses_device_ || !has_path_search()) return;
  const std::string_view text = outcome.what();
  std::array<char, 1 + kLongestWhy> bytes{kGivesUp};
  const std::size_t length = text.copy(&bytes[1], std::min(text.find(" [from "), kLongestWhy));
  ::send(socket_.get(), bytes.data(), 1 + length, MSG_NOSIGNAL | MSG_DONTWAIT);
}

void Handshake::give_up(const Error& error) noexcept {
  hang_up();
  const std::shared_ptr<Endpoint> endpoint = endpoint_.lock();
  if (!endpoint) return;
  const bool is_told = unless_out_of_memory([&] {
    const Error named(error.code(), "connection to " + peer_address_ + " failed: " + error.what());
    endpoint->post_until_stopped([named](Endpoint& self) { self.fail(named); });
  });
  if (!is_told) endpoint->request(Request::hang_up);
}

// A probe that is cut short at once, as by a cancellation, says nothing about its path.
void Handshake::hang_up() noexcept {
  constexpr std::chrono::milliseconds kTellingSilence{250};
  if (probe_ && std::chrono::steady_clock::now() - probe_->since > kTellingSilence) {
    unless_out_of_memory([this] { note_probe_failure(PathFailure::silence); });
  }
  probe_.reset();
  has_hung_up_.store(true);
  timer_ = {};
  const UninheritedFd closed = std::move(socket_);
  if (closed) core_->watcher().unwatch(closed.get());
}

}  // namespace cqpoll::detail
