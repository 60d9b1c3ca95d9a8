#pragma once

#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>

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
    const int polled = ibv_poll_cq(get(), static_cast<int>(completions.size()), batch_.data());
    for (std::size_t i = 0; static_cast<int>(i) < polled; ++i) {
      completions[i] = {std::bit_cast<nic::WorkId>(batch_[i].wr_id), batch_[i].qp_num, batch_[i].byte_len,
                        batch_[i].status};
    }
    return polled;
  }

  Arming arm() noexcept override { return ibv_req_notify_cq(get(), 0) == 0 ? Arming::armed : Arming::broken; }

 private:
  const CqHandle cq_;
  std::array<ibv_wc, kMaxBatch> batch_{};
};

class VerbsReceiveQueue final : public nic::ReceiveQueue {
 public:
  VerbsReceiveQueue(ibv_pd* pd, std::size_t depth) {
    ibv_srq_init_attr attributes{.attr = {.max_wr = static_cast<std::uint32_t>(depth), .max_sge = 1}};
    srq_.reset(made_by("ibv_create_srq", ibv_create_srq(pd, &attributes)));
    for (std::size_t i = 0; i < kMaxBatch; ++i) {
      requests_[i] = {0, i + 1 < kMaxBatch ? &requests_[i + 1] : nullptr, &sges_[i], 1};
    }
  }

  ibv_srq* get() const { return srq_.get(); }
  const void* identity() const noexcept override { return get(); }

  // The constructor links the requests into one chain, so a short batch uses the end of that chain.
  std::size_t post(std::span<const nic::Receive> receives, Error& failure) noexcept override {
    std::size_t next = kMaxBatch - receives.size();
    ibv_recv_wr* first = &requests_[next];
    for (const nic::Receive& receive : receives) {
      requests_[next].wr_id = std::bit_cast<std::uint64_t>(receive.id);
      sges_[next] = sge_of(receive.data, receive.length, receive.key);
      ++next;
    }
    ibv_recv_wr* bad_request = first;
    const int error = ibv_post_srq_recv(get(), first, &bad_request);
    if (error == 0) return receives.size();
    failure = make_error([&] { return verbs_failure("ibv_post_srq_recv", error); });
    return static_cast<std::size_t>(bad_request - first);
  }

 private:
  SrqHandle srq_;
  std::array<ibv_recv_wr, kMaxBatch> requests_{};
  std::array<ibv_sge, kMaxBatch> sges_{};
};

}  // namespace cqpoll::detail
