#pragma once

#include <algorithm>
#include <array>

#include "cqpoll/message.h"
#include "transport/wire/packet.h"

namespace cqpoll::detail {

// A message of which only some frames have arrived.
struct UnfinishedMessage {
  bool is_large() const { return bytes.size() > kLargeAbove; }

  Message bytes;
  std::size_t footprint = 0;
};

// The unfinished messages of the streams that a receiver is not reading at the moment. Large messages that overlap
// count as one against the limits, as TxStreams explains. Only the connection's poller may call it.
class RxStreams {
 public:
  struct Load {
    std::size_t size = 0;
    std::size_t footprint = 0;
  };

  // The entry of the stream that is being read is empty.
  UnfinishedMessage& operator[](unsigned stream) { return streams_[stream]; }
  bool has_large_message() const { return std::ranges::any_of(streams_, &UnfinishedMessage::is_large); }
  bool has_message_of_user() const {
    return std::any_of(streams_.begin(), streams_.begin() + kUserStreams,
                       [](const auto& each) { return !each.bytes.empty(); });
  }

  // Of the large messages that overlap with one on the current stream.
  Load overlapping() const {
    Load load = finished_;
    for (const UnfinishedMessage& each : streams_) add_if_large(each, load);
    return load;
  }
  // Returns whether other large messages are still under way.
  bool on_finished(const UnfinishedMessage& message) {
    add_if_large(message, finished_);
    if (!has_large_message()) finished_ = {};
    return has_large_message();
  }

  std::uint64_t large_bytes_taken = 0;  // ever

 private:
  static void add_if_large(const UnfinishedMessage& message, Load& load) {
    if (message.is_large()) load = {load.size + message.bytes.size(), load.footprint + message.footprint};
  }

  std::array<UnfinishedMessage, kAllStreams> streams_;
  Load finished_;
};

}  // namespace cqpoll::detail
