#include "mock_verbs/engine/node.h"

#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {

Node::Node(std::shared_ptr<Fabric> fabric) : NodeCore(std::move(fabric)) {}

Node::~Node() { stop_agent(); }

void Node::close_region(std::uint32_t key) {
  datagrams_.collect();  // Deliver the datagrams that have already arrived, while the key is still valid.
  windows_.revoke_region(key);
  datagrams_.collect();  // This waits for a delivery that found the region just before the revocation.
  wait_for_requesters();
  for (CompletionQueue* queue : queues_.completion_queues()) queue->drain_sub_cqs();
}

void Node::reregister(std::uint32_t key, const Region& region) {
  close_region(key);
  regions().publish(key, region);
}

void Node::deregister(std::uint32_t key, Api api) {
  close_region(key);
  if (fabric().settings().strict) report_users_of(key, api);
  regions().remove(key);
}

void Node::report_users_of(std::uint32_t key, Api api) {
  const auto report = [&](std::optional<std::uint64_t> wr_id, const std::string& place) {
    if (!wr_id) return;
    fabric().launch_state().report_misuse(name_of(Verb::dereg_mr, api) + " on " + name_of(Object::mr, api) + " " +
                                          hex(key) + ": " + name_of_request(*wr_id, api) + ", " + place +
                                          ", still uses it; poll its completion or destroy its queue first");
  };
  queues_.for_each_queue_pair([&](const QpEntry& each) {
    report(each.control.forget_sends_using(key), "posted to " + name_of(Object::qp, api) + " " + hex(each.qpn));
  });
  for (ReceiveQueue* queue : receive_queues_) report(queue->find_user_of(key), "a posted receive");
}

}  // namespace cqpoll::mock
