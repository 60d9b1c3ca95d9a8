#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "transport/connection/endpoint.h"
#include "transport/setup/socket.h"
#include "transport/setup/transport_core.h"
#include "transport/wire/hello.h"

namespace cqpoll::detail {

// What the two sides of a handshake have in common. A handshake exchanges hellos on a TCP socket, makes and connects a
// link, and gives that link to the endpoint as a lane. An in-band link then takes the socket. Otherwise the socket
// stays open and silent, because its end tells of the peer's death long before the device would. Only the background
// poller may call a handshake, except during run_blocking(). Its endpoint and the watch on its socket keep it alive.
class Handshake : public ControlChannel, public std::enable_shared_from_this<Handshake> {
 public:
  virtual ~Handshake() { discard_new_link(); }

  void hang_up() noexcept override;
  void fall_back(const std::string& reason) noexcept override;

 protected:
  Handshake(std::shared_ptr<TransportCore> core, Shard& shard, Lane::Role role);

  // Like shared_from_this(), but it cannot throw, so a step may call it.
  std::shared_ptr<Handshake> share() noexcept { return weak_from_this().lock(); }

  template <class Step>
  static Error error_of(const Step& step) noexcept try {
    step();
    return {};
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }

  // A step may throw Error or std::bad_alloc, which leads to give_up(). No step runs after a hang-up.
  template <class Step>
  void run(const Step& step) noexcept {
    const std::shared_ptr<Handshake> self = share();  // the step may end the watch that owns this object
    if (has_hung_up_.load()) return;
    if (const Error error = error_of(step)) give_up(error);
  }
  // Runs `work` on a blocking thread, and then `next` as a step, with the error that `work` has thrown. Until then the
  // socket is not read, and only `work` may use the link and the hellos.
  void run_blocking(std::function<void()> work, std::function<void(const Error&)> next);
  // Runs the step whenever the socket has one of those epoll events.
  void run_when(std::uint32_t events, std::function<void()> step);
  // Calls on_hello() once `peer_` holds the peer's next hello.
  void read_hello();
  void write(std::string_view bytes);

  Hello own_hello(const std::string& data) const;
  // Makes a link with one of the providers, connects it to `peer` if that is given, and offers it in `hello`. If that
  // fails, this puts the reason in `hello` and throws Error. It blocks, and so does connecting such a link.
  void offer_link(Hello& hello, const Providers& providers, const LinkOffer* peer);
  void connect_link(std::string_view peer_address);
  bool takes_tcp() const { return core_->devices().in_band_provider() != nullptr; }
  bool both_take_tcp() const { return takes_tcp() && peer_.takes_tcp; }
  bool takes_only_tcp() const { return core_->devices().offered_providers().empty(); }

  // One of these two gives the endpoint its lane. `then` runs on the endpoint's poller afterwards.
  void use_offered_link(std::function<void()> then = {});
  void use_in_band_link(const std::string& fallback_reason);

  virtual void on_hello() = 0;
  virtual void give_up(const Error& error) noexcept;

  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  std::weak_ptr<Endpoint> endpoint_;
  std::string peer_address_;
  UninheritedFd socket_;
  std::string read_ahead_;  // the bytes that the host had read before it handed over the socket
  HelloReader reader_;
  Hello peer_;
  DeviceSet::NewLink new_link_;  // empty once the endpoint has the link
  TimerHandle timer_;            // for the deadline of the current step

 private:
  void hand_over_link(const std::string& fallback_reason, std::function<void()> then);
  void read_after_hello();
  void discard_new_link() noexcept;

  const Lane::Role role_;
  std::atomic<bool> has_hung_up_{false};
};

}  // namespace cqpoll::detail
