#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/node.h"
#include "mock_verbs/engine/receive_queue.h"
#include "mock_verbs/engine/send_queue.h"

namespace cqpoll::mock {

// A queue pair: its state machine, its two work queues, and the gate through which the peer reaches it. The front end's
// QP or jetty object owns it.
class QueuePair final : Agent::Client, Context::RemovalListener, QpControl {
 public:
  struct InitAttributes {
    ibv_qp_type type = IBV_QPT_RC;
    std::uint32_t pd = 0;
    CompletionQueue* send_completions = nullptr;
    CompletionQueue* receive_completions = nullptr;
    ReceiveQueue* shared_receives = nullptr;  // If this is null, the queue pair gets its own receive queue.
    ibv_qp_cap capacity{};
    bool signal_all = false;
    void* subject = nullptr;             // This names the queue pair in events. If null, no event is raised.
    void* owner = nullptr;               // The front end reads this pointer back from QpEntry::owner.
    bool continues_after_error = false;  // If set, a failed request does not stop the send queue.
  };

  // The caller of the functions of this group, including the destructor, holds the control lock.
  QueuePair(Node& node, Context& context, const InitAttributes& init);
  ~QueuePair();
  void modify(const ibv_qp_attr& change, int mask);
  ibv_qp_attr query();

  // Any thread may call the functions below. Each post returns 0, or an errno with `*bad_wr` set.
  int post_send(ibv_send_wr* request, ibv_send_wr** bad_wr);
  int post_all_or_none(ibv_send_wr* request, ibv_send_wr** bad_wr);
  int post_receive(ibv_recv_wr* request, ibv_recv_wr** bad_wr);

  std::uint32_t free_send_slots();
  Api api() const { return context_.api(); }
  std::uint32_t number() const { return qpn_; }

 private:
  void service() override;
  void on_cq_overrun() override;
  std::optional<std::uint64_t> forget_sends_using(std::uint32_t key) override;
  // After the device is removed, nothing more arrives or completes, not even as flushed.
  void on_device_removed() override;

  // The caller of every function below holds `lock_`.
  ibv_qp_state state() const { return attributes_.qp_state; }
  int post_locked(ibv_send_wr* request, ibv_send_wr** bad_wr);
  bool refuses_posts() const;
  bool loses_sends();
  void take_datagrams(const ibv_qp_attr& attributes);
  void open_gate(const ibv_qp_attr& attributes);
  std::optional<Cqe> close_gate();
  void raise(ibv_event_type type);
  void handle_responder_error();
  void follow_sends();
  void enter_error();
  void flush_receives();
  void drop_completions() const;
  void reset();

  Context& context_;
  Node& node_;
  const InitAttributes init_;
  std::optional<ReceiveQueue> own_receives_;
  ReceiveQueue& receives_;
  SendQueue sends_;
  const std::uint32_t qpn_;
  QpRecord& record_;
  const QpEntry entry_;

  SpinLock lock_;
  ibv_qp_attr attributes_{};
  bool was_moved_to_error_ = false;  // The program, and not a failure, has put the queue pair into the error state.
  Offset sub_cq_ = 0;
  Heap::Block bounce_buffer_;
  // Set if a stopped requester was evicted. It may still write to the memory that it could reach, so that memory and
  // this queue pair's number are never reused.
  bool requester_stalled_ = false;
};

}  // namespace cqpoll::mock
