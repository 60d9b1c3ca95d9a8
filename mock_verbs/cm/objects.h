#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "mock_verbs/engine/cm_exchange.h"
#include "mock_verbs/front/call.h"

// The objects of librdmacm. Like the real library, this front end drives queue pairs through the public verbs, so the
// control lock is taken only around its steps in the engine.
namespace cqpoll::mock::cm {

class Library;

struct Channel : rdma_event_channel, Placed<Channel, Object::cm_channel> {
  Library* library = nullptr;
  std::optional<EventQueue> engine;
  std::atomic<int> readers{0};
};

struct Id : rdma_cm_id, Placed<Id, Object::cm_id> {
  Library* library = nullptr;
  CmId* engine = nullptr;
  bool is_synchronous = false;                 // then its channel is its own
  std::atomic<bool> had_connect_error{false};  // which is its last event
  ibv_sa_path_rec path{};
  std::uint8_t type_of_service = 0;
  std::uint8_t ack_timeout = 16;
  std::uint8_t retry_count = 7;
  std::uint8_t responder_resources = 0;
  std::uint8_t initiator_depth = 0;
  std::optional<ibv_qp_init_attr> for_callers;  // of a listener that rdma_create_ep made
};

// What the library keeps for one process on one fabric. Programs use its contexts for as long as they like, so it lasts
// until the process moves to another fabric.
class Library {
 public:
  // Any thread. Throws ENODEV if no device can be opened.
  static Library& current();
  Library();
  ~Library();

  OpenDevice& home() { return *home_; }
  std::unique_lock<std::mutex> lock() { return take_control_to_destroy(*home_); }

  // Without the control lock. The first is null for a device that cannot be opened now.
  ibv_context* context_of(std::uint32_t device);
  ibv_pd* default_pd_of(ibv_context* context);

  // With it.
  std::optional<CmExchange> exchange;
  Owned<Channel> channels;
  Owned<Id> ids;

 private:
  struct Held {
    ibv_context* context = nullptr;
    ibv_pd* pd = nullptr;
  };

  std::mutex mutex_;
  std::list<Held> held_;
  OpenDevice* home_ = nullptr;
};

inline Channel& own(rdma_event_channel* channel) { return static_cast<Channel&>(*channel); }
inline Id& own(rdma_cm_id* id) { return static_cast<Id&>(*id); }
inline bool is_for_datagrams(const rdma_cm_id& id) { return id.qp_type == IBV_QPT_UD; }

// Runs a call past the instruments. Returns 0, or -1 with errno set.
template <class Body>
int call_on(Verb verb, const Tracked& subject, Body body) {
  return Call(verb, subject).run(body) != 0 ? -1 : 0;
}

// Throws what a failed call of either library has left in errno.
template <class Made>
Made* made(Made* object, const char* call) {
  if (object == nullptr) refuse_for_errno(call);
  return object;
}

// All below throw, and are called without the control lock.
Id& add_id(Library& library, rdma_event_channel* channel, void* context, rdma_port_space space, CmId* engine);
// Copies the engine's addresses into the public structure, and attaches the id to their device.
void publish_addresses(Id& id);
// Waits for the next event of a synchronous id, leaves it in `id.event`, and throws if it is a failure.
void await_event(Id& id);
// Takes the id's queue pair, if it has one, to `state` with the attributes of the connection.
void move_queue_pair(Id& id, ibv_qp_state state);
// Takes it to RTS and then runs `step` in the engine. If either fails, so does the queue pair.
void connect_queue_pair(Id& id, const std::function<void(CmId&)>& step);

// Takes a step that an event will end, and waits for that on a synchronous id. On any other, a second thread may read
// the event and destroy the id as soon as the lock is released, so nothing may follow this.
template <class Step>
void begin(Id& id, Step step) {
  std::unique_lock lock = id.library->lock();
  step(*id.engine);
  const bool waits = id.is_synchronous;
  lock.unlock();
  if (waits) await_event(id);
}

}  // namespace cqpoll::mock::cm
