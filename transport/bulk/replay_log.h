#pragma once

#include "transport/lane/lane_owner.h"
#include "transport/memory/ring.h"

namespace cqpoll::detail {

// Keeps the frames of each packet until the peer has confirmed it, so that another lane can send them again. Only a
// connection with failover has one, and only its poller may call it. tests/model/failover.pml checks the rules.
class ReplayLog final : public FrameSource {
 public:
  // The peer has received all but the last `peer_window` packets, or it would not have granted their credits.
  explicit ReplayLog(std::size_t peer_window) : peer_window_(peer_window) {}
  // The source must outlive the calls of write_frames().
  void read_from(FrameSource& source) { source_ = &source; }

  bool has_unconfirmed() const { return !is_suspended_ && sent_ != 0; }
  bool has_packets_to_resend() const { return is_suspended_ ? !packets_.empty() : sent_ != packets_.size(); }
  // `count` is of the current lane's packets with frames, and wraps around.
  void confirm(std::uint32_t count) {
    while (has_unconfirmed() && !is_at_or_before(count, first_)) drop_oldest();
  }

  // The lane has been replaced, and nothing is sent until resume(). Returns false if that was so already.
  bool suspend() { return !std::exchange(is_suspended_, true); }
  bool is_suspended() const { return is_suspended_; }
  // The peer has received that many packets on the replaced lane, and will take no more there.
  Violation resume(std::uint32_t count) {
    if (count - first_ > sent_) return "it miscounts the packets of a lane that has failed";
    while (first_ != count) drop_oldest();
    first_ = 0;
    sent_ = 0;
    is_suspended_ = false;
    return nullptr;
  }
  std::size_t largest_packet() const {
    std::size_t largest = 0;
    for (std::size_t index = 0; index < packets_.size(); ++index) largest = std::max(largest, packets_[index].size());
    return largest;
  }

  bool has_frames() const override { return !is_suspended_ && (has_packets_to_resend() || source_->has_frames()); }
  std::size_t frame_bytes() const override {
    return sent_ != packets_.size() ? packets_[sent_].size() : source_->frame_bytes();
  }
  bool fits_in(std::size_t room) const override { return sent_ == packets_.size() || packets_[sent_].size() <= room; }
  void write_frames(PacketBuilder& builder) override {
    if (sent_ != packets_.size()) {
      const Message& frames = packets_[sent_++];
      frames.copy_to({builder.write(frames.size()), frames.size()});
      return;
    }
    source_->write_frames(builder);
    packets_.push(builder.keep_frames());
    if (++sent_ > peer_window_) drop_oldest();
  }

 private:
  void drop_oldest() {
    packets_.pop();
    ++first_;
    --sent_;
  }

  const std::size_t peer_window_;
  FrameSource* source_ = nullptr;
  Ring<Message> packets_;
  std::uint32_t first_ = 0;  // how many packets with frames the lane had sent before the oldest one here
  std::size_t sent_ = 0;     // how many of `packets_` the lane has sent
  bool is_suspended_ = false;
};

}  // namespace cqpoll::detail
