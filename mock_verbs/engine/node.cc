#include "mock_verbs/engine/node.h"

#include <unistd.h>

#include "mock_verbs/engine/completion_queue.h"
#include "mock_verbs/engine/queue_pair.h"
#include "mock_verbs/fabric/mischief.h"
#include "mock_verbs/fabric/text.h"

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
  const std::lock_guard lock(arenas_mutex_);
  if (!arenas_[slot]) arenas_[slot] = fabric_->map_arena(slot);
  return *static_cast<Arena*>(arenas_[slot].get());
}

std::optional<Chaos> Node::new_chaos() {
  const std::optional<std::uint64_t>& seed = fabric_->settings().chaos_seed;
  return seed ? std::optional(Chaos(*seed, ++chaotic_objects_)) : std::nullopt;
}

void Node::lock_memory(std::uint64_t bytes) {
  if (exceeds_locked_memory(*fabric_, locked_bytes_ + bytes)) refuse(ENOMEM, "the cap on locked memory is reached");
  locked_bytes_ += bytes;
}

// Like most NICs, this lets a number rest before it is used again. Chaos does not.
std::uint32_t Node::add_queue_pair(QueuePair& queue_pair) {
  const std::size_t resting = fabric_->settings().chaos_seed ? 0 : 256;
  const bool reuse = free_indexes_.size() > resting || indexes_used_ == queue_pairs_.size();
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

void Node::wait_out_visitors() {
  for (QpRecord& record : std::span(arena_.queue_pairs).first(indexes_used_.load())) {
    record.door.wait_out(*fabric_, slot_, record.door.state().visits(), record.peer_life.load());
  }
}

void Node::close_region(std::uint32_t key) {
  datagrams_.collect();  // those that have arrived
  windows_.revoke_region(key);
  datagrams_.collect();  // outlasts a delivery that has just found the region
  wait_out_visitors();
  for (CompletionQueue* queue : completion_queues_) queue->settle();
}

void Node::reregister(std::uint32_t key, const Region& region) {
  close_region(key);
  regions_.publish(key, region);
}

void Node::deregister(std::uint32_t key, Dialect dialect) {
  close_region(key);
  if (fabric_->settings().strict) report_users_of(key, dialect);
  regions_.remove(key);
}

void Node::report_users_of(std::uint32_t key, Dialect dialect) {
  const auto report = [&](std::optional<std::uint64_t> wr_id, const std::string& place) {
    if (!wr_id) return;
    fabric_->instruments().report_misuse(name_of(Verb::dereg_mr, dialect) + " on " + name_of(Object::mr, dialect) +
                                         " " + hex(key) + ": " + name_of_request(*wr_id, dialect) + ", " + place +
                                         ", still uses it; poll its completion or destroy its queue first");
  };
  for_each_queue_pair([&](QueuePair& each) {
    report(each.forget_sends_using(key), "posted to " + name_of(Object::qp, dialect) + " " + hex(each.number()));
  });
  for (ReceiveQueue* queue : receive_queues_) report(queue->find_user_of(key), "a posted receive");
}

}  // namespace cqpoll::mock
