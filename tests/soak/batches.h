// The soak's batches. Their notices and replies use a stream of their own, beside the numbered messages.
#pragma once

#include <cstring>
#include <optional>

#include "tests/soak/board.h"
#include "tests/support/paged_text.h"

namespace cqpoll::soak {

inline constexpr unsigned kBatchStream = 1;
inline constexpr std::size_t kPages = 96;
inline constexpr std::size_t kPageBytes = 4096;

// The pages that a client writes to. An empty message asks for their key, and a notice says where in the noise the
// bytes were taken from. The server's poller calls it.
class BatchTarget {
 public:
  BatchTarget(const Transport& transport, std::string_view noise) : transport_(transport), noise_(noise) {}

  void on_message(const Connection& client, const Message& message) {
    if (message.empty()) {
      pages_.emplace(std::string(kPages * kPageBytes, ' '));
      try {
        exposure_ = transport_.expose(pages_->bytes(), Access::read_write);
        client.send_on(kBatchStream, Message(exposure_.key()));
      } catch (const Error& error) {
        check(error.code() == Errc::stopped, "memory can be exposed until the exit:", error.what());
      }
      return;
    }
    const std::size_t start = std::stoul(message.to_string());
    check(pages_ && start != std::exchange(latest_start_, start), "a notice comes once");
    for (std::size_t page = 0; page < kPages; ++page) {
      check(std::memcmp(&(*pages_)[(kPages - 1 - page) * kPageBytes], &noise_[start + page * kPageBytes], kPageBytes) ==
                0,
            "every byte is in place when the notice comes");
    }
    client.send_on(kBatchStream, Message("checked"));
  }

 private:
  const Transport& transport_;
  const std::string_view noise_;
  std::optional<test::PagedText> pages_;
  Exposure exposure_;
  std::size_t latest_start_ = SIZE_MAX;
};

// Writes one batch after another, now and then with a key that the server has revoked. The client's poller calls it.
class BatchWriter {
 public:
  BatchWriter(Board& board, const Memory& noise) : board_(board), noise_(noise) {}

  // `keep_alive` owns this object.
  void on_reply(const Connection& server, const Message& reply, const std::string& stale_key,
                const std::shared_ptr<void>& keep_alive) {
    if (key_.empty()) key_ = reply.to_string();
    if (++count_ % 16 == 0) {
      Batch stale;
      stale.pieces.add({0, 0, kPageBytes});
      server.write_batch(stale_key, noise_, std::move(stale), [this, keep_alive](const Error& error) {
        check(static_cast<bool>(error), "a stale key fails its batch");
        board_.stale_keys += error.code() == Errc::access_denied ? 1 : 0;
      });
    }
    const std::size_t start = count_ % 100'000;
    Batch batch{.notice = Message(std::to_string(start)), .notice_stream = kBatchStream};
    for (std::size_t page = 0; page < kPages; ++page)
      batch.pieces.add({start + page * kPageBytes, (kPages - 1 - page) * kPageBytes, kPageBytes});
    server.write_batch(key_, noise_, std::move(batch),
                       [this, keep_alive](const Error& error) { board_.batches += error ? 0 : 1; });
  }

 private:
  Board& board_;
  const Memory& noise_;
  std::string key_;
  std::size_t count_ = 0;
};

}  // namespace cqpoll::soak
