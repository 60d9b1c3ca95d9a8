// Polling and arming JFCs, and reading completion events and asynchronous events.
#include <poll.h>

#include "mock_verbs/fabric/text.h"
#include "mock_verbs/urma/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::urma;

namespace {

using Stage = Jfc::Stage;

constexpr std::size_t kLargestBatch = 16;  // One call returns at most this many records, or this many JFCs with events.
constexpr int kRestartCall = 512;  // This is the kernel's ERESTARTSYS, which the real driver lets through to programs.

bool is_chaotic(OpenDevice& opened) { return opened.node().fabric().settings().chaos_seed.has_value(); }

int poll_records(Jfc& jfc, int most, urma_cr_t* records) {
  const QueueTable& queues = jfc.open_device->node().queues();
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only the first `stops` elements are read
  std::array<std::uint32_t, kLargestBatch> suspended;
  int count = 0;
  bool again = true;
  while (again && count == 0) {
    std::size_t stops = 0;
    again = false;
    jfc.engine->poll(std::min(static_cast<std::size_t>(std::max(most, 0)), kLargestBatch),
                     [&](const Completion& completion) {
                       again = true;
                       const QpEntry* queue_pair = queues.find_queue_pair(completion.wc.qp_num);
                       if (queue_pair == nullptr) return;  // The completion's jetty is being deleted.
                       const auto& peer_qp = *static_cast<const JettyQueuePairs::PeerQp*>(queue_pair->owner);
                       bool needs_marker = false;
                       if (!peer_qp.queue_pairs->translate(peer_qp, completion, records[count], needs_marker)) return;
                       if (needs_marker) suspended[stops++] = records[count].local_id;
                       ++count;
                     });
    for (std::size_t left = stops; left > 0; --left) JettyQueuePairs::mark_suspended(*jfc.engine, suspended[left - 1]);
  }
  return count;
}

[[gnu::noinline]] int poll_instrumented(Jfc& jfc, int most, urma_cr_t* records) {
  int count = 0;
  Call call(Verb::poll_cq, jfc);
  const int error = call.run([&] {
    count = poll_records(jfc, most, records);
    if (count == 0) call.leave_out_of_trace();
    for (const urma_cr_t& record : std::span(records, call.is_traced() ? static_cast<std::size_t>(count) : 0)) {
      call.note("[user_ctx " + std::to_string(record.user_ctx) + ", jetty " + hex(record.local_id) + ", status " +
                std::to_string(record.status) + "]");
    }
  });
  if (error == 0) return count;
  // When a poll fails, udma loses the records that it had already taken, so discard one batch here too.
  if (!jfc.destroyed.load()) poll_records(jfc, most, records);
  return -1;
}

urma_async_event_type_t type_of(int event) {
  switch (event) {
    case IBV_EVENT_CQ_ERR: return URMA_EVENT_JFC_ERR;
    case IBV_EVENT_SRQ_LIMIT_REACHED: return URMA_EVENT_JFR_LIMIT;
    case IBV_EVENT_PORT_ACTIVE: return URMA_EVENT_PORT_ACTIVE;
    case IBV_EVENT_PORT_ERR: return URMA_EVENT_PORT_DOWN;
    case IBV_EVENT_DEVICE_FATAL: return URMA_EVENT_DEV_FATAL;
    default: return URMA_EVENT_JETTY_ERR;
  }
}

void acknowledge(Call& call, EventQueue* events, void* subject, unsigned count) {
  if (events == nullptr || !events->acknowledge(subject, count)) {
    call.report_misuse("it acknowledges more events than were read for this object");
  }
}

}  // namespace

int urma_poll_jfc(urma_jfc_t* jfc, int most, urma_cr_t* records) {
  if (to_mock(jfc).open_device->instrumented) return poll_instrumented(to_mock(jfc), most, records);
  return poll_records(to_mock(jfc), most, records);
}

urma_status_t urma_rearm_jfc(urma_jfc_t* jfc, bool solicited_only) {
  Jfc& queue = to_mock(jfc);
  Call call(Verb::req_notify_cq, queue);
  return status_of(call.run([&] {
    call_arm_hook(*queue.open_device, nullptr);
    // The URMA guides say that arming fails while records remain, but with udma it never fails. Chaos alternates
    // between the two behaviours.
    if (is_chaotic(*queue.open_device)) {
      const std::uint32_t arming = ++queue.armings;
      require(arming % 2 == 0 || queue.engine->is_empty(), ENODATA, "records remain; poll them first");
    }
    const Stage wanted = solicited_only ? Stage::armed_for_solicited : Stage::armed;
    Stage seen = queue.stage.load();
    if (seen == Stage::event_read) {
      call.report_misuse("its last event has not been acknowledged, so this arms nothing; call urma_ack_jfc first");
    }
    if (seen < wanted && queue.stage.compare_exchange_strong(seen, wanted)) queue.engine->arm(solicited_only);
  }));
}

int urma_wait_jfc(urma_jfce_t* jfce, std::uint32_t most, int milliseconds, urma_jfc_t** jfcs) {
  static std::atomic<std::uint32_t> waits{0};
  std::size_t count = 0;
  Call call(Verb::get_cq_event, to_mock(jfce));
  const int error = call.run([&] {
    if (is_chaotic(*to_mock(jfce).open_device)) {
      const std::uint32_t wait = ++waits;
      require(wait % 8 != 1, kRestartCall, "chaos interrupts it");
    }
    if (pollfd readable{jfce->fd, POLLIN, 0}; milliseconds != 0 && ::poll(&readable, 1, milliseconds) < 0) {
      refuse_for_errno("poll");
    }
    for (; count < std::min<std::size_t>(most, kLargestBatch); ++count) {
      Event event;
      if (!to_mock(jfce).engine->pop(event)) break;
      jfcs[count] = static_cast<urma_jfc_t*>(event.subject);
      to_mock(jfcs[count]).stage.store(Stage::event_read);
      call.note("gives " + to_mock(jfcs[count]).name);
    }
    if (count == 0) call.leave_out_of_trace();
  });
  return error != 0 ? -1 : static_cast<int>(count);
}

void urma_ack_jfc(urma_jfc_t** jfcs, std::uint32_t* events, std::uint32_t count) {
  for (std::uint32_t index = 0; index < count; ++index) {
    urma_jfc_t* jfc = jfcs[index];
    if (events[index] == 0) continue;
    Call call(Verb::ack_cq_events, to_mock(jfc));
    call.run([&] {
      to_mock(jfc).stage.store(Stage::may_arm);
      acknowledge(call, jfc->jfc_cfg.jfce != nullptr ? &*to_mock(jfc->jfc_cfg.jfce).engine : nullptr, jfc,
                  events[index]);
    });
  }
}

urma_status_t urma_get_async_event(urma_context_t* context, urma_async_event_t* event) {
  Opened& opened = to_mock(context);
  const int errno_before = errno;
  bool is_reset = false;
  Call call(Verb::get_async_event, opened);
  const int error = call.run([&] {
    Event next;
    if (!opened.engine->events().pop(next)) refuse_for_errno("no event");
    // The union's pointers share one address, so any member will do.
    *event = {context, {static_cast<urma_jfc_t*>(next.subject)}, type_of(next.type), next.subject};
    if (next.subject == nullptr) event->element.port_id = 0;
    call.note("gives event " + std::to_string(event->event_type));
    // Under chaos, the device is removed by a reset. liburma turns the event of a reset into a failure that sets no
    // errno.
    is_reset = event->event_type == URMA_EVENT_DEV_FATAL && is_chaotic(opened);
    if (event->event_type != URMA_EVENT_JETTY_ERR) return;
    const std::lock_guard lock(opened.node().control_mutex());
    if (std::optional<JettyQueuePairs>& queue_pairs = to_mock(event->element.jetty).engine;
        queue_pairs && !opened.engine->is_removed()) {
      queue_pairs->fail();
    }
  });
  if (is_reset) errno = errno_before;
  return error != 0 || is_reset ? URMA_FAIL : URMA_SUCCESS;
}

void urma_ack_async_event(urma_async_event_t* event) {
  Opened& opened = to_mock(const_cast<urma_context_t*>(event->urma_ctx));
  Call call(Verb::ack_async_event, opened);
  call.run([&] {
    if (event->priv != nullptr) acknowledge(call, &opened.engine->events(), event->priv, 1);
  });
}
