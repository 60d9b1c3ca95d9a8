#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "runtime/out_of_memory.h"
#include "runtime/verbs_channel.h"
#include "transport/backends/rdma/nic.h"
#include "transport/backends/rdma/verbs/handles.h"

// The completion channel, the CQ and the SRQ that a poller's QPs share.
namespace cqpoll::detail {

class VerbsChannel final : public nic::CompletionChannel {
 public:
  explicit VerbsChannel(ibv_context* context)
      : channel_(made_by("ibv_create_comp_channel", ibv_create_comp_channel(context))), vector_(next_vector(*context)) {
    make_nonblocking(channel_->fd);
  }

  ibv_comp_channel* get() const { return channel_.get(); }
  // The interrupt vector of the channel's CQs.
  int vector() const { return vector_; }
  int descriptor() const noexcept override { return channel_->fd; }
  bool consume_events() noexcept override { return consume_channel_events(get()); }

 private:
  // Each vector interrupts one CPU. The pollers take the vectors in turn, and each process begins at another.
  static int next_vector(const ibv_context& context) {
    static constinit std::atomic<unsigned> channels_made{0};
    const auto vectors = static_cast<unsigned>(std::max(context.num_comp_vectors, 1));
    return static_cast<int>((static_cast<unsigned>(::getpid()) + channels_made++) % vectors);
  }

  const ChannelHandle channel_;
  const int vector_;
};

class VerbsCompletionQueue final : public nic::CompletionQueue {
 public:
  VerbsCompletionQueue(const VerbsChannel& channel, std::size_t size)
      : cq_(made_by(
            "ibv_create_cq",
            ibv_create_cq(channel.get()->context, static_cast<int>(size), nullptr, channel.get(), channel.vector()),
            size * 64)) {}

  ibv_cq* get() const { return cq_.get(); }
  const void* identity() const noexcept override { return get(); }

  int poll(std::span<nic::Completion> completions) noexcept override {
    static_assert(sizeof(nic::Completion) == sizeof(ibv_wc) && offsetof(ibv_wc, wr_id) == 0 &&
                  offsetof(nic::Completion, status) == offsetof(ibv_wc, status) &&
                  offsetof(nic::Completion, length) == offsetof(ibv_wc, byte_len) &&
                  offsetof(nic::Completion, immediate) == offsetof(ibv_wc, imm_data) &&
                  offsetof(nic::Completion, flags) == offsetof(ibv_wc, wc_flags) &&
                  nic::Completion::kHasImmediate == IBV_WC_WITH_IMM &&
                  offsetof(nic::Completion, qp_number) == offsetof(ibv_wc, qp_num));
    return ibv_poll_cq(get(), static_cast<int>(completions.size()), reinterpret_cast<ibv_wc*>(completions.data()));
  }

  Arming arm() noexcept override { return ibv_req_notify_cq(get(), 0) == 0 ? Arming::armed : Arming::broken; }

 private:
  const CqHandle cq_;
};

class VerbsReceiveQueue final : public nic::ReceiveQueue {
 public:
  VerbsReceiveQueue(ibv_pd* pd, std::size_t depth) : slots_(depth) {
    ibv_srq_init_attr attributes{.attr = {.max_wr = static_cast<std::uint32_t>(depth), .max_sge = 1}};
    srq_.reset(made_by("ibv_create_srq", ibv_create_srq(pd, &attributes)));
  }

  ibv_srq* get() const { return srq_.get(); }
  const void* identity() const noexcept override { return get(); }

  void prepare(const nic::Receive& receive) noexcept override {
    Slot& slot = slots_[receive.id.value];
    slot.sge = sge_of(receive.data, receive.length, receive.key);
    slot.request = {std::bit_cast<std::uint64_t>(receive.id), nullptr, &slot.sge, 1};
  }

  std::size_t post(std::span<const std::uint32_t> slots, Error& failure) noexcept override {
    ibv_recv_wr* first = nullptr;
    for (std::size_t index = slots.size(); index-- > 0;) {
      ibv_recv_wr& request = slots_[slots[index]].request;
      request.next = std::exchange(first, &request);
    }
    ibv_recv_wr* bad_request = first;
    const int error = ibv_post_srq_recv(get(), first, &bad_request);
    if (error == 0) return slots.size();
    failure = make_error([&] { return verbs_failure("ibv_post_srq_recv", error); });
    const auto is_bad = [&](std::uint32_t slot) { return &slots_[slot].request == bad_request; };
    return static_cast<std::size_t>(std::ranges::find_if(slots, is_bad) - slots.begin());
  }

 private:
  struct alignas(64) Slot {
    ibv_recv_wr request;
    ibv_sge sge;
  };

  SrqHandle srq_;
  std::vector<Slot> slots_;
};

}  // namespace cqpoll::detail
