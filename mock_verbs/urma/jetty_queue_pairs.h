#pragma once

#include <urma_api.h>

#include <deque>
#include <list>
#include <map>

#include "mock_verbs/engine/queue_pair.h"

namespace cqpoll::mock::urma {

// A jetty of some process, and the token that was given for it.
struct Peer {
  urma_jetty_id_t id{};
  std::uint32_t token = 0;
};

// The engine's queue pairs behind one jetty. An RC jetty is its first. An RM jetty is only known by that one, and has
// another for each jetty that it sends to, and for each that sends to it.
class JettyQueuePairs final : Agent::Client {
 public:
  struct PeerQp {
    JettyQueuePairs* queue_pairs = nullptr;
    urma_jetty_id_t peer{};
    std::optional<QueuePair> queue_pair;
  };

  // With the control lock held. `jetty` has its configuration, and is given its id.
  JettyQueuePairs(Node& node, Context& context, urma_jetty_t& jetty, QueuePair::InitAttributes init);
  ~JettyQueuePairs();
  void bind(const Peer& peer);
  void unbind();
  // Into the error state: what is outstanding is flushed, and a marker follows.
  void fail();

  // Any thread.
  QueuePair& first() const { return *first_; }
  // Without the control lock, as the first call for a peer waits for its process.
  QueuePair& queue_pair_for(const Peer& peer);
  // With the lock of its JFC held. Returns false if the completion is not to be seen there. Sets `owes_marker` if
  // mark_suspended() is to follow.
  bool translate(const PeerQp& peer_qp, const Completion& completion, urma_cr_t& record, bool& needs_marker);
  static void mark_suspended(CompletionQueue& queue, std::uint32_t jetty_id);
  // The requests that the device never began, once the flush's marker has been polled.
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
  std::list<PeerQp> peer_qps_;  // under the control lock
  QueuePair* const first_;
  std::atomic<bool> has_failed_{false};

  std::mutex outward_mutex_;                                               // taken before the control lock
  std::map<std::pair<std::uint32_t, std::uint32_t>, QueuePair*> outward_;  // by the peer's id and token

  std::mutex flush_mutex_;
  bool has_stopped_ = false;  // so that no more requests count as begun
  bool is_flushed_ = false;
  std::deque<urma_cr_t> unhandled_;
};

}  // namespace cqpoll::mock::urma
