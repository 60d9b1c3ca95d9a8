#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/receive_queue.h"
#include "mock_verbs/engine/send_queue.h"

namespace cqpoll::mock {

// A queue pair: its state, and the door through which its peer reaches it.
class QueuePair final : Agent::Client, Context::RemovalListener, QpControl {
 public:
  struct Parts {
    ibv_qp_type type = IBV_QPT_RC;
    std::uint32_t pd = 0;
    CompletionQueue* send_completions = nullptr;
    CompletionQueue* receive_completions = nullptr;
    ReceiveQueue* shared_receives = nullptr;  // null: the queue pair gets its own
    ibv_qp_cap capacity{};
    bool signal_all = false;
    void* subject = nullptr;  // names the queue pair in events; null: it raises none
    void* owner = nullptr;    // for the front end
    bool carries_on = false;  // after a request has failed
  };

  // With the control lock held.
  QueuePair(Node& node, Context& context, const Parts& parts);
  ~QueuePair();
  void modify(const ibv_qp_attr& change, int mask);
  ibv_qp_attr query();

  // Any thread.
  int post_send(ibv_send_wr* request, ibv_send_wr** refused);
  int post_all_or_none(ibv_send_wr* request, ibv_send_wr** refused);
  int post_receive(ibv_recv_wr* request, ibv_recv_wr** refused);

  std::uint32_t free_send_slots();
  Dialect dialect() const { return context_.dialect(); }
  std::uint32_t number() const { return qpn_; }

 private:
  void attend() override;
  void break_down() override;
  std::optional<std::uint64_t> forget_sends_using(std::uint32_t key) override;
  // After the device is removed, nothing more arrives or completes, not even as flushed.
  void on_device_removed() override;

  // All with lock_ held.
  ibv_qp_state state() const { return attributes_.qp_state; }
  int post_locked(ibv_send_wr* request, ibv_send_wr** refused);
  void take_datagrams(const ibv_qp_attr& attributes);
  void open_door(const ibv_qp_attr& attributes);
  std::optional<Entry> shut_door();
  void raise(ibv_event_type type);
  void notice_offence();
  void follow_sends();
  void enter_error();
  void flush_receives();
  void reset();

  Context& context_;
  Node& node_;
  const Parts parts_;
  std::optional<ReceiveQueue> own_receives_;
  ReceiveQueue& receives_;
  SendQueue sends_;
  const std::uint32_t qpn_;
  QpRecord& record_;
  const QpEntry entry_;

  SpinLock lock_;
  ibv_qp_attr attributes_{};
  Offset lane_ = 0;
  Heap::Block errand_buffer_;
  bool visitor_stalled_ = false;  // a stopped peer may still write to what it could reach, which is then never reused
};

}  // namespace cqpoll::mock
