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
// link, and gives that link to the endpoint as a lane; if the lane's probe fails, it begins again with another link. An
// in-band link then takes the socket. Otherwise the socket stays open and silent, because its end tells of the peer's
// death long before the device would. Only the background poller may call a handshake, except during run_blocking().
// Its endpoint and the watch on its socket keep it alive.
class Handshake : public ControlChannel, public std::enable_shared_from_this<Handshake> {
 public:
  virtual ~Handshake() { discard_new_link(); }

  void hang_up() noexcept override;
  void say_why(const Error& outcome) noexcept override;
  void on_opened() noexcept override;

 protected:
  Handshake(std::shared_ptr<TransportCore> core, Shard& shard, Lane::Role role, const ForeignWire* foreign_wire);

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
  // Runs the step after that time, unless `timer_` is replaced first.
  void run_after(std::chrono::nanoseconds delay, std::function<void()> step);
  // Returns at most `most` bytes. If none has arrived, it returns none and has `retry` run when some have.
  std::string read_some(std::size_t most, const std::function<void()>& retry);
  // Calls on_hello() once `peer_` holds the peer's next hello.
  void read_hello();
  void write(std::string_view bytes);

  Hello own_hello(const std::string& data) const;
  // Makes `new_link_`, and offers it in `hello`. It blocks and throws Error, and so does connecting such a link.
  void offer_link(Hello& hello, const Candidate& candidate);
  void connect_link(std::string_view peer_address);
  void discard_new_link() noexcept;
  // These two give the device and the GID at the ends of `new_link_`. The second needs the peer's offer.
  std::string describe_own_end() const;
  std::string describe_path() const;
  // Keeps describe_path() in `path_`, for the connection's info and for describe_broken_path().
  void note_path();
  std::string describe_broken_path() const;
  bool takes_tcp() const { return core_->devices().in_band_provider() != nullptr; }
  bool both_take_tcp() const { return takes_tcp() && peer_.takes_tcp; }
  bool prefers_tcp() const { return core_->devices().allowed_providers().front()->is_in_band(); }
  bool has_path_search() const { return (peer_.features & kPathSearch) != 0; }

  // One of these two gives the endpoint its lane. `config` needs only what concerns the probe, and on a foreign wire
  // the windows. `then` runs on the endpoint's poller afterwards.
  void use_offered_link(Lane::Config config, std::function<void()> then = {});
  void use_in_band_link(const std::string& fallback_reason);
  // From here on, the end of the socket is the end of the connection.
  void watch_for_hang_up();
  // Tells the history, if a probe is under way.
  void note_probe_failure(PathFailure failure);

  virtual void on_hello() = 0;
  // The peer has sent kFallBack or kAnotherHello.
  virtual void on_link_rejected(char byte);
  virtual void give_up(const Error& error) noexcept;

  const std::shared_ptr<TransportCore> core_;
  Shard& shard_;
  const ForeignWire* const foreign_wire_;  // null on cqpoll's own wire
  std::weak_ptr<Endpoint> endpoint_;
  std::string peer_address_;
  UninheritedFd socket_;
  std::string read_ahead_;  // the bytes that the host had read before it handed over the socket
  HelloReader reader_;
  Hello peer_;
  // What this side's hellos say.
  Features features_ = kPathSearch | kBulk;
  std::string name_in_history_;  // the peer's; empty if the history is not to learn from this handshake
  std::string path_;             // describe_path() of the latest link that the endpoint was given
  DeviceSet::NewLink new_link_;  // empty once the endpoint has the link
  TimerHandle timer_;            // for the deadline of the current step

 private:
  struct Probe {
    PathId path;
    std::chrono::steady_clock::time_point since;
  };

  // `info` needs only the fallback reason and the local address.
  void hand_over_link(Lane::Config config, ConnectionInfo info, std::function<void()> then);
  void read_after_hello();

  const Lane::Role role_;
  std::optional<Probe> probe_;
  bool has_read_hello_ = false;
  bool is_path_local_ = false;
  bool uses_device_ = false;  // and so the socket is free for kGivesUp
  std::atomic<bool> has_hung_up_{false};
};

}  // namespace cqpoll::detail
