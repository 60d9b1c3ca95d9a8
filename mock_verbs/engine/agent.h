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

// The only thread that the mock adds to a process. The thread sleeps until it is notified or a timer is due. It then
// does what a NIC does in the background: retries, events and flushes. The process counts as alive on the fabric for as
// long as this thread lives. The node owns the agent.
class Agent {
 public:
  class Client {
   public:
    // The agent calls this with the control lock held, when the client's topic has been notified or the client's timer
    // is due. A call may be spurious.
    virtual void service() = 0;
    // The agent calls this in place of service() when a watched process has died. The process may have died after
    // changing shared memory but before sending the notification for the change.
    virtual void on_peer_death() { service(); }

   protected:
    ~Client() = default;

   private:
    friend Agent;
    Clock::time_point due_ = Clock::time_point::max();
  };

  // Starts the thread and claims a process slot. `control` is the node's control lock.
  Agent(Fabric& fabric, std::mutex& control);
  ~Agent();

  std::uint32_t slot() const { return slot_; }

  // The caller of these three holds the control lock. After watch(), the agent checks periodically whether the process
  // in `slot` has died.
  void subscribe(Topic topic, Client& client);
  void unsubscribe(Topic topic, Client& client);
  void watch(std::uint32_t slot, std::uint32_t incarnation);

  // Asks for a call of `client.service()` at `time`. A client has one timer, so the earliest of several requests wins.
  // Any thread may call this.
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
