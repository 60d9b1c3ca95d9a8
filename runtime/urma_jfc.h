#pragma once

#include <urma_api.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>

// What every user of a JFC and its JFCE has to do.
namespace cqpoll::detail {

// Each event is acknowledged at once: udma takes no new arming until then, and no delete ever waits for one.
// Returns false if the JFCE is broken.
inline bool consume_jfce_events(urma_jfce_t* jfce) {
  constexpr int kRestartCall = 512;  // the kernel's ERESTARTSYS, which the driver lets out
  std::array<urma_jfc_t*, 16> jfcs{};
  std::array<std::uint32_t, jfcs.size()> ones{};
  ones.fill(1);
  for (;;) {
    const int count = urma_wait_jfc(jfce, jfcs.size(), 0, jfcs.data());
    if (count > 0) urma_ack_jfc(jfcs.data(), ones.data(), static_cast<std::uint32_t>(count));
    if (count == 0 || (count < 0 && errno != EINTR && errno != kRestartCall)) return count == 0;
  }
}

// Polls and arms one JFC, on one thread at a time.
class JfcReader {
 public:
  static constexpr std::size_t kMaxBatch = 16;

  explicit JfcReader(urma_jfc_t* jfc) : jfc_(jfc) {}

  // Only an empty batch shows that the JFC is empty. Check is_broken() then.
  std::span<const urma_cr_t> poll(std::size_t most) {
    const int count = urma_poll_jfc(jfc_, static_cast<int>(std::min(most, kMaxBatch)), batch_.data());
    if (count <= 0) {
      is_broken_ = is_broken_ || count < 0;  // records may have been lost
      return {};
    }
    refusals_ = 0;
    return {batch_.data(), static_cast<std::size_t>(count)};
  }

  // Arming may be refused while records remain. Only if no poll finds any is the JFC taken for broken.
  bool arm() {
    constexpr int kMostRefusals = 100;
    refusals_ = urma_rearm_jfc(jfc_, false) == URMA_SUCCESS ? 0 : refusals_ + 1;
    is_broken_ = is_broken_ || refusals_ == kMostRefusals;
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
