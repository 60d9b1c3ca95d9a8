#pragma once

#include <linux/futex.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <utility>

#include "mock_verbs/fabric/fabric.h"

namespace cqpoll::mock {

// The one thread that the mock adds to a process. It sleeps until a peer rings or a timer is due, and does what a NIC
// would do unasked: retries, events, flushes. While it lives, the process counts as alive on the fabric.
class Agent {
 public:
  class Client {
   public:
    // Called with the control lock held, when the client's topic was rung or its time came. May be spurious.
    virtual void service() = 0;
    // A watched process has died, maybe between doing something and ringing about it.
    virtual void on_peer_death() { service(); }

   protected:
    ~Client() = default;

   private:
    friend Agent;
    Clock::time_point due_ = Clock::time_point::max();
  };

  // Takes a process slot. `control` is the node's control lock.
  Agent(Fabric& fabric, std::mutex& control);
  ~Agent();

  std::uint32_t slot() const { return slot_; }

  // With the control lock held.
  void subscribe(Topic topic, Client& client);
  void unsubscribe(Topic topic, Client& client);
  void watch(std::uint32_t slot, std::uint32_t incarnation);

  // Any thread. Of several requests, the earliest stands.
  void wake_at(Client& client, Clock::time_point time);

 private:
  void claim_slot();
  bool try_claim_slot(std::uint32_t slot, std::uint32_t incarnation);
  void run();
  Client* next_due_client();
  Clock::time_point next_deadline();
  bool forget_dead_peers();

  Fabric& fabric_;
  std::mutex& control_;
  std::uint32_t slot_ = 0;
  robust_list_head robust_head_{};
  robust_list robust_entry_{};
  std::array<std::set<Client*>, kTopicCount> clients_;
  std::map<std::uint32_t, std::uint32_t> watched_peers_;
  std::mutex timers_mutex_;
  std::set<std::pair<Clock::time_point, Client*>> timers_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace cqpoll::mock
