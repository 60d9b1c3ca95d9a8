#pragma once

#include <rdma/rdma_cma.h>

#include <cstdint>
#include <deque>
#include <optional>

#include "mock_verbs/engine/cm_ports.h"
#include "mock_verbs/engine/event_queue.h"

namespace cqpoll::mock {

// What a CmId needs from the object that owns it. Every call is made with the node's control lock held.
class CmHost {
 public:
  // Fills in the sending process, and delivers the message as soon as the link and the receiver's mailbox allow.
  virtual void send(CmMessage message) = 0;
  // Asks for a call of CmId::service() at `time` or earlier.
  virtual void wake_at(Clock::time_point time) = 0;
  virtual CmPorts& ports() = 0;
  // Names this process, but no id in it.
  virtual CmCommId own_comm_id() const = 0;
  // A dead peer is reported only after all the messages that it sent have been received.
  virtual bool has_died(const CmCommId& peer) const = 0;

 protected:
  ~CmHost() = default;
};

// A listener, or one end of a connection, as the kernel's connection manager keeps it. A CmId never touches a queue
// pair, because that is librdmacm's job. The dispatcher owns the id, and the node's control lock guards it. A call in
// the wrong state throws EINVAL.
class CmId {
 public:
  struct Event {
    rdma_cm_event_type type{};
    int status = 0;
    CmConnParams params;
    CmId* new_id = nullptr;  // Only a CONNECT_REQUEST has a new id.
  };
  struct Options {
    bool shares_port = false;
    bool ipv6_only = false;
  };

  CmId(CmHost& host, const Fabric& fabric, std::uint32_t number, bool for_datagrams);

  void bind(const CmAddress& address);
  void resolve_address(const std::optional<CmAddress>& source, const CmAddress& destination);
  void resolve_route();
  void listen(int backlog);
  void connect(const CmConnParams& params);
  void accept(const CmConnParams& params);
  void reject(const CmConnParams& params, int reason);
  void establish();
  // Returns false if the connection has already ended. In that case no event will follow.
  bool disconnect();
  // Rejects or disconnects the peer, if there is a peer, and releases the port. The id cannot connect afterwards.
  void close();

  // Each event stays in this id, and a notification that names `subject` is pushed to `queue`. While `queue` is null,
  // the events wait here without a notification.
  void set_event_queue(EventQueue* queue, void* subject);
  // Removes and returns the oldest event. Call this once for each notification that is popped from the event queue.
  Event take_event();
  const std::deque<Event>& unread_events() const { return events_; }

  std::uint32_t number() const { return number_; }
  const CmAddress& source() const { return source_; }
  const CmAddress& destination() const { return destination_; }
  bool has_route() const { return state_ >= State::routed; }
  std::uint32_t first_psn() const { return number_ * 0x9e37'79b1 >> 8; }
  // The result is empty until the peer's request or reply has arrived.
  const std::optional<CmConnParams>& peer_params() const { return peer_params_; }
  Options& options() { return options_; }

  // Only the dispatcher calls the functions of this group.
  bool listens_to(const CmMessage& request) const;
  bool has_room_for_request() const { return events_.size() < backlog_; }
  void add_connect_request(CmId& new_id, const CmMessage& request);
  bool has_peer(const CmCommId& name) const { return peer_ == name; }
  void receive(const CmMessage& message);
  // Handles a timeout, the peer's death and the device's removal. Returns the time at which to call again.
  Clock::time_point service();

 private:
  enum class State : std::uint8_t {
    idle,
    bound,
    listening,
    resolved,
    routed,
    connecting,
    replied,  // The active side has received the reply.
    requested,
    accepted,  // The passive side has sent the reply.
    connected,
    disconnecting,
    time_wait,
    closed,
  };

  void expect(bool holds, const char* rule) const;
  void enter(State state, std::optional<Clock::duration> timeout = {});
  void send(CmMessage::Kind kind, const CmConnParams& params = {}, int reason = 0);
  void raise(rdma_cm_event_type type, int status = 0, const CmConnParams& params = {}, CmId* new_id = nullptr);
  void send_request();
  void on_reject(int reason, const CmConnParams& params);
  void on_disconnect(int status);
  void on_timeout();
  bool is_connecting() const { return state_ >= State::connecting && state_ <= State::accepted; }

  CmHost& host_;
  const Fabric& fabric_;
  const std::uint32_t number_;
  const bool for_datagrams_;
  Options options_;
  State state_ = State::idle;
  Clock::time_point deadline_ = Clock::time_point::max();
  CmAddress source_;
  CmAddress destination_;
  std::uint32_t removals_at_binding_ = 0;
  bool knows_of_removal_ = false;
  CmPorts::Lease port_;
  std::size_t backlog_ = 0;
  CmConnParams request_;
  Clock::time_point gives_up_on_listener_;
  bool will_resend_request_ = false;
  CmCommId peer_;
  std::optional<CmConnParams> peer_params_;
  std::deque<Event> events_;
  EventQueue* queue_ = nullptr;
  void* subject_ = nullptr;
};

// These are the InfiniBand specification's reason codes for a rejection.
inline constexpr int kRejectedForTimeout = 4;
inline constexpr int kRejectedForNoListener = 8;
inline constexpr int kRejectedByProgram = 28;
inline constexpr int kRejectedForVendorOption = 35;

}  // namespace cqpoll::mock
