#include "cqpoll/error.h"

namespace cqpoll {
namespace {

class Category final : public std::error_category {
 public:
  const char* name() const noexcept override { return "cqpoll"; }

  std::string message(int code) const override {
    switch (static_cast<Errc>(code)) {
      case Errc::stopped: return "the poller has stopped";
      case Errc::invalid_option: return "invalid option";
      case Errc::cannot_sleep: return "the source has no descriptor to sleep on";
      case Errc::would_deadlock: return "a poller cannot wait for itself";
      case Errc::no_device: return "no usable device";
      case Errc::device_failure: return "the device failed";
      case Errc::timed_out: return "timed out";
      case Errc::refused: return "the peer refused the connection";
      case Errc::protocol_error: return "the peer broke the protocol";
      case Errc::peer_lost: return "the peer was lost";
      case Errc::closed: return "the connection is closed";
      case Errc::aborted: return "the connection was aborted";
      case Errc::message_too_large: return "the message is too large";
      case Errc::would_block: return "the send queue is full";
      case Errc::forked: return "it was made before a fork and belongs to the parent; make a new runtime in the child";
      case Errc::cancelled: return "it was cancelled";
      case Errc::access_denied: return "the exposed memory does not allow that";
      case Errc::no_such_method: return "the server has no such method";
      case Errc::call_failed: return "the call failed";
      case Errc::needs_device: return "no device can reach that memory, and it may not be copied";
      case Errc::overloaded: return "the server is overloaded";
      case Errc::draining: return "the server is draining";
      case Errc::unavailable: return "no replica is up";
    }
    return "unknown error";
  }
};

}  // namespace

// The category is never destroyed, because the destructors of other statics may still make and print error codes.
const std::error_category& error_category() noexcept {
  static const Category* const category = new Category;  // NOLINT(bugprone-unhandled-exception-at-new)
  return *category;
}

}  // namespace cqpoll
