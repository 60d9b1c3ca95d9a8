#pragma once

#include <urma_api.h>

#include "mock_verbs/engine/queue_pair.h"
#include "mock_verbs/front/call.h"
#include "mock_verbs/urma/jetty_queue_pairs.h"

// The objects that URMA programs hold. Each object is liburma's public structure, extended with the engine's objects.
namespace cqpoll::mock::urma {

// Returns the only priority whose entry in priority_info allows that type of path. Its service level is the same
// number.
constexpr std::uint8_t priority_of(urma_tp_type_t path) { return path == URMA_CTP ? 6 : 2; }

constexpr bool has_path(const DeviceSpec& device, urma_tp_type_t path) {
  return (path == URMA_RTP && device.has_rtp) || (path == URMA_CTP && device.has_ctp);
}

struct Device : urma_device_t, ListedDevice {
  Device() : urma_device_t{} {}
};

struct Jfce : urma_jfce_t, TrackedObject<Jfce, Object::channel> {
  std::optional<EventQueue> engine;
};

struct Jfc : urma_jfc_t, TrackedObject<Jfc, Object::cq> {
  // After an event has been read, arming has no effect until the event is acknowledged.
  enum class Stage : std::uint8_t { may_arm, armed_for_solicited, armed, event_read };

  std::optional<CompletionQueue> engine;
  std::atomic<Stage> stage{Stage::may_arm};
  std::atomic<std::uint32_t> armings{0};
};

struct Jfr : urma_jfr_t, TrackedObject<Jfr, Object::srq> {
  std::optional<ReceiveQueue> engine;
  std::atomic<bool> has_failed{false};
};

struct Jetty : urma_jetty_t, TrackedObject<Jetty, Object::qp> {
  std::optional<JettyQueuePairs> engine;
  bool has_refused_deletion = false;
};

struct TargetJetty : urma_target_jetty_t, TrackedObject<TargetJetty, Object::import> {
  Peer peer;
  urma_transport_mode_t mode = URMA_TM_RM;
  urma_tp_type_t path = URMA_RTP;
};

struct Segment : urma_target_seg_t, Tracked {
  // Only a registered segment has a local key, and only an imported segment has a remote key. The other key is 0, which
  // gives no access.
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  bool is_imported = false;
};

struct OwnSegment : Segment, ListMember<OwnSegment, Object::mr> {};
struct ImportedSegment : Segment, ListMember<ImportedSegment, Object::import> {};

struct Opened : urma_context_t, OpenDevice {
  std::uint32_t pd = 0;  // URMA has no protection domains, so each context acts as one PD.
  bool is_at_die_level =
      false;  // For a bonding device: it uses the primary EID of one I/O die, and not its ports' EIDs.
  ObjectList<Jfce> jfces;
  ObjectList<Jfc> jfcs;
  ObjectList<Jfr> jfrs;
  ObjectList<Jetty> jetties;
  ObjectList<TargetJetty> targets;
  ObjectList<OwnSegment> segments;
  ObjectList<ImportedSegment> imported_segments;

  std::size_t object_count() const {
    return jfces.size() + jfcs.size() + jfrs.size() + jetties.size() + targets.size() + segments.size() +
           imported_segments.size();
  }
};

inline Device& to_mock(urma_device_t* device) { return static_cast<Device&>(*device); }
inline Opened& to_mock(urma_context_t* context) { return static_cast<Opened&>(*context); }
inline Jfce& to_mock(urma_jfce_t* jfce) { return static_cast<Jfce&>(*jfce); }
inline Jfc& to_mock(urma_jfc_t* jfc) { return static_cast<Jfc&>(*jfc); }
inline Jfr& to_mock(urma_jfr_t* jfr) { return static_cast<Jfr&>(*jfr); }
inline Jetty& to_mock(urma_jetty_t* jetty) { return static_cast<Jetty&>(*jetty); }
inline TargetJetty& to_mock(urma_target_jetty_t* target) { return static_cast<TargetJetty&>(*target); }
inline Segment& to_mock(urma_target_seg_t* segment) { return static_cast<Segment&>(*segment); }

// liburma returns a few errno values unchanged, and returns URMA_FAIL for all the others.
inline urma_status_t status_of(int error) {
  const bool is_passed_on =
      error == 0 || error == EAGAIN || error == ENOMEM || error == EPERM || error == EINVAL || error == EEXIST;
  return is_passed_on ? error : URMA_FAIL;
}

// Runs a control-path call: `body(context, call)` runs with the control lock held.
template <class Body>
urma_status_t control(Verb verb, const Tracked& subject, Body body) noexcept {
  Call call(verb, subject);
  return status_of(mock::control<Opened>(call, subject, [&](Opened& opened) { body(opened, call); }));
}

// Like control(), for a call that deletes, unimports or unbinds. Such a call also works on a removed device.
// `body(context, call, lock)` may release the lock.
template <class Body>
urma_status_t teardown(Verb verb, const Tracked& subject, Body body) noexcept {
  Call call(verb, subject);
  return status_of(call.run([&] {
    std::unique_lock lock = lock_control_to_destroy(*subject.open_device);
    body(static_cast<Opened&>(*subject.open_device), call, lock);
  }));
}

// Replaces URMA_DEF_ORDER in `flags` with the mode's default order type, as liburma does. Throws if the mode does not
// allow the order type.
template <class Flags>
void resolve_order_type(Call& call, urma_transport_mode_t mode, Flags& flags) {
  const unsigned usual = mode == URMA_TM_RC ? URMA_OL : URMA_OI;
  if (flags.bs.order_type == URMA_DEF_ORDER) flags.bs.order_type = usual & 0xff;
  call.require_or_misuse(flags.bs.order_type == usual || (mode == URMA_TM_RC && flags.bs.order_type == URMA_OT), EINVAL,
                         "order_type does not suit trans_mode");
}

inline void require_mode(const Opened& opened, urma_transport_mode_t mode) {
  require(mode == URMA_TM_RM || (mode == URMA_TM_RC && opened.engine->spec().has_rc), EINVAL,
          "the device does not have that trans_mode");
}

}  // namespace cqpoll::mock::urma
