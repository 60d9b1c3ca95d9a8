#pragma once

#include <urma_api.h>

#include <deque>
#include <list>
#include <map>

#include "mock_verbs/engine/queue_pair.h"

namespace cqpoll::mock::urma {

// A jetty of any process, and the token that the program gave when it imported the jetty.
struct Peer {
  urma_jetty_id_t id{};
  std::uint32_t token = 0;
  bool is_reached = true;  // If this is false, every request to the peer times out.
};

// The engine's queue pairs behind one jetty. The number of the first queue pair is the jetty's id. An RC jetty has only
// that queue pair. An RM jetty uses the first queue pair only as its public name, and has another queue pair for each
// jetty that it sends to and for each jetty that sends to it. The Jetty owns this object.
class JettyQueuePairs final : Agent::Client {
 public:
  struct PeerQp {
    JettyQueuePairs* queue_pairs = nullptr;
    urma_jetty_id_t peer{};
    std::optional<QueuePair> queue_pair;
  };

  // The caller of the functions of this group, including the destructor, holds the control lock. `jetty` must already
  // have its configuration, and the constructor fills in its id.
  JettyQueuePairs(Node& node, Context& context, urma_jetty_t& jetty, QueuePair::InitAttributes init);
  ~JettyQueuePairs();
  void bind(const Peer& peer);
  void unbind();
  // Moves the jetty to the error state. The outstanding requests are flushed, and a FLUSH_ERR_DONE marker follows them.
  void fail();

  // Any thread may call the functions below.
  QueuePair& first() const { return *first_; }
  // Returns the queue pair that sends to `peer`. The first call for a peer waits for the peer's process, so call this
  // without the control lock.
  QueuePair& queue_pair_for(const Peer& peer);
  // Fills in `record` from a completion. Returns false if the record must not appear in the JFC. Sets `needs_marker` if
  // the caller has to call mark_suspended() afterwards. The caller holds the lock of the JFC's completion queue.
  bool translate(const PeerQp& peer_qp, const Completion& completion, urma_cr_t& record, bool& needs_marker);
  static void mark_suspended(CompletionQueue& queue, std::uint32_t jetty_id);
  // Moves the requests that the device never began into `records`, and returns their number. Returns 0 until the
  // flush's marker has been polled.
  std::size_t take_unhandled(std::span<urma_cr_t> records);
  bool has_unhandled();

 private:
  void service() override;
  PeerQp& add_peer_qp(void* subject);
  void connect(PeerQp& peer_qp, const Peer& peer, std::uint32_t peer_qpn);
  bool translate_failure(const Completion& completion, urma_cr_t& record, bool& needs_marker);

  Node& node_;
  Context& context_;
  urma_jetty_t& jetty_;
  const QueuePair::InitAttributes init_;
  std::list<PeerQp> peer_qps_;  // The control lock guards this list.
  QueuePair* const first_;
  std::atomic<bool> has_failed_{false};

  std::mutex outward_mutex_;                                               // Take this mutex before the control lock.
  std::map<std::pair<std::uint32_t, std::uint32_t>, QueuePair*> outward_;  // The key is the peer's jetty id and token.

  std::mutex flush_mutex_;
  bool has_stopped_ = false;  // Once this is set, no further flushed request counts as begun.
  bool is_flushed_ = false;
  std::deque<urma_cr_t> unhandled_;
};

}  // namespace cqpoll::mock::urma
