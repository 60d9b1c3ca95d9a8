#pragma once

#include <urma_api.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>

// Polling, arming and event handling for a JFC and its JFCE, shared by the transport and by make_urma_source().
namespace cqpoll::detail {

// Reads all waiting events. Each event is acknowledged at once, because udma does not let a JFC be armed again until
// then, and so that deleting a JFC never waits for an acknowledgement. Returns false if the JFCE is broken.
inline bool consume_jfce_events(urma_jfce_t* jfce) {
  constexpr int kRestartCall = 512;  // the kernel's ERESTARTSYS, which the driver passes to user space
  std::array<urma_jfc_t*, 16> jfcs{};
  std::array<std::uint32_t, jfcs.size()> ones{};
  ones.fill(1);
  for (;;) {
    const int count = urma_wait_jfc(jfce, jfcs.size(), 0, jfcs.data());
    if (count > 0) urma_ack_jfc(jfcs.data(), ones.data(), static_cast<std::uint32_t>(count));
    if (count == 0) return true;
    if (count < 0 && errno != EINTR && errno != kRestartCall) return false;
  }
}

// Polls and arms one JFC. Only one thread at a time may call it.
class JfcReader {
 public:
  static constexpr std::size_t kMaxBatch = 16;

  explicit JfcReader(urma_jfc_t* jfc) : jfc_(jfc) {}

  // A short batch does not show that the JFC is empty; only an empty batch does. After an empty batch, check
  // is_broken(). The records are valid until the next call.
  std::span<const urma_cr_t> poll(std::size_t max_records) {
    const int count = urma_poll_jfc(jfc_, static_cast<int>(std::min(max_records, kMaxBatch)), batch_.data());
    if (count <= 0) {
      is_broken_ = is_broken_ || count < 0;  // records may have been lost
      return {};
    }
    refusals_ = 0;
    return {batch_.data(), static_cast<std::size_t>(count)};
  }

  // Returns false if the device refuses, which it may do while the JFC still has records. The JFC counts as broken only
  // after many refusals with no record polled in between.
  bool arm() {
    constexpr int kMaxRefusals = 100;
    refusals_ = urma_rearm_jfc(jfc_, false) == URMA_SUCCESS ? 0 : refusals_ + 1;
    is_broken_ = is_broken_ || refusals_ == kMaxRefusals;
    return refusals_ == 0;
  }

  bool is_broken() const { return is_broken_; }

 private:
  urma_jfc_t* const jfc_;
  int refusals_ = 0;
  bool is_broken_ = false;
  std::array<urma_cr_t, kMaxBatch> batch_{};
};

}  // namespace cqpoll::detail
