#include "mock_verbs/engine/node.h"

#include <unistd.h>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/queue_pair.h"

namespace cqpoll::mock {

Node::Node(std::shared_ptr<Fabric> fabric)
    : fabric_(std::move(fabric)),
      pid_(::getpid()),
      agent_(std::make_unique<Agent>(*fabric_, control_)),
      slot_(agent_->slot()),
      arena_(arena_of(slot_)),
      heap_(arena_),
      regions_(arena_.regions),
      queue_pairs_(Limits{}.max_qp) {}

Node::~Node() { agent_.reset(); }

bool Node::is_inherited() const { return ::getpid() != pid_; }

Arena& Node::arena_of(std::uint32_t slot) {
  if (!arenas_[slot]) arenas_[slot] = fabric_->map_arena(slot);
  return *static_cast<Arena*>(arenas_[slot].get());
}

// Like most NICs, this gives out fresh numbers while it has them, which hides bugs that reuse would show.
std::uint32_t Node::add_queue_pair(QueuePair& queue_pair) {
  constexpr std::size_t kRestingNumbers = 256;
  const bool reuse = free_indexes_.size() > kRestingNumbers || indexes_used_ == queue_pairs_.size();
  if (reuse && free_indexes_.empty()) refuse(ENOMEM, "no queue pair number is free");
  const std::uint32_t index = reuse ? free_indexes_.front() : indexes_used_++;
  if (reuse) free_indexes_.pop_front();
  queue_pairs_[index].store(&queue_pair);
  return make_qpn(slot_, index);
}

void Node::remove_queue_pair(std::uint32_t qpn, bool reuse_number) {
  queue_pairs_[index_of(qpn)].store(nullptr);
  if (reuse_number) free_indexes_.push_back(index_of(qpn));
}

void Node::deregister(std::uint32_t key) {
  regions_.revoke(key);
  for_each_queue_pair([](QueuePair& queue_pair) { queue_pair.wait_out_peer(); });
  for (CompletionQueue* queue : completion_queues_) queue->settle();
  regions_.remove(key);
}

}  // namespace cqpoll::mock
