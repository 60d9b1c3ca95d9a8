#pragma once

#include <deque>

#include "runtime/urma_jfc.h"
#include "transport/backends/rdma/urma/urma_context.h"

// The JFCE and the JFC that a poller's jetties share, and the JFR of one jetty.
namespace cqpoll::detail {

// A local key is the address of the segment's urma_target_seg_t.
inline urma_sge_t urma_sge_of(const std::byte* data, std::size_t length, MemoryKey key) {
  return {.addr = reinterpret_cast<std::uintptr_t>(data),
          .len = static_cast<std::uint32_t>(length),
          .tseg = reinterpret_cast<urma_target_seg_t*>(key)};
}

class Jfce final : public nic::CompletionChannel {
 public:
  explicit Jfce(const UrmaContext& context);

  urma_jfce_t* get() const { return jfce_.get(); }
  int descriptor() const noexcept override { return jfce_->fd; }
  bool consume_events() noexcept override { return consume_jfce_events(get()); }

 private:
  const UrmaHandle<urma_jfce_t, urma_delete_jfce> jfce_;
};

class Jfc final : public nic::CompletionQueue {
 public:
  Jfc(const UrmaContext& context, const Jfce& jfce, std::size_t size);

  urma_jfc_t* get() const { return jfc_.get(); }
  const void* identity() const noexcept override { return get(); }
  int poll(std::span<nic::Completion> completions) noexcept override;
  Arming arm() noexcept override;

 private:
  // A URMA_CR_WR_FLUSH_ERR_DONE record that has been polled, but not yet reported.
  struct Marker {
    std::uint32_t jetty;
    // When `records_polled_` reaches this value, every record that was in the JFC with the marker has been polled.
    std::uint64_t due;
  };

  // Reports the markers that are due once `polled` records have been polled. Returns their number.
  int take_markers(std::span<nic::Completion> completions, std::uint64_t polled);

  const UrmaHandle<urma_jfc_t, urma_delete_jfc> jfc_;
  JfcReader reader_;
  std::uint64_t records_polled_ = 0;
  std::deque<Marker> markers_;
};

class Jfr {
 public:
  Jfr(const UrmaContext& context, urma_transport_mode_t mode, std::size_t depth);

  urma_jfr_t* get() const { return jfr_.get(); }
  // A peer needs this token in order to send to the JFR.
  std::uint32_t token() const { return token_; }
  // If the device refuses, this returns false and `failure` says why.
  bool post(const nic::Receive& receive, Error& failure) noexcept;

 private:
  const UrmaErrors& errors_;
  const std::uint32_t token_;
  UrmaHandle<urma_jfr_t, urma_delete_jfr> jfr_;
};

}  // namespace cqpoll::detail
