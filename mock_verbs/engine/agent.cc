#include "mock_verbs/engine/agent.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <future>

namespace cqpoll::mock {
namespace {

constexpr std::chrono::milliseconds kDeathCheckInterval{250};

// Blocks all signals while it exists. A thread that is started meanwhile inherits the mask, and so never takes a signal
// that is meant for the program.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    ::sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

Agent::Agent(Fabric& fabric, std::mutex& control) : fabric_(fabric), control_(control) {
  std::packaged_task<void()> start([this] { claim_slot(); });
  std::future<void> started = start.get_future();
  {
    const SignalsBlocked blocked;
    thread_ = std::thread([this, start = std::move(start)]() mutable {
      start();
      if (slot_ != 0) run();
    });
  }
  started.wait();
  if (slot_ == 0) thread_.join();
  started.get();
}

Agent::~Agent() {
  stopping_.store(true);
  fabric_.slot(slot_).wake();
  thread_.join();
}

// Takes the slot if its incarnation word still has the value `incarnation`, and clears what the last owner left behind.
// The FUTEX_WAITERS bit keeps the slot from counting as alive yet.
bool Agent::try_claim_slot(std::uint32_t slot, std::uint32_t incarnation) {
  std::atomic<std::uint32_t>& word = fabric_.slot(slot).incarnation;
  robust_head_.futex_offset = reinterpret_cast<char*>(&word) - reinterpret_cast<char*>(&robust_entry_);
  if (!word.compare_exchange_strong(incarnation, static_cast<std::uint32_t>(::gettid()) | FUTEX_WAITERS)) return false;
  fabric_.wipe_arena(slot);
  for (std::atomic<std::uint32_t>& count : fabric_.slot(slot).live_objects) count.store(0);
  return true;
}

void Agent::claim_slot() {
  ::pthread_setname_np(::pthread_self(), "cqpoll-mock");
  ::prctl(PR_SET_TIMERSLACK, 1000);
  robust_head_.list.next = &robust_entry_;
  robust_entry_.next = &robust_head_.list;
  if (::syscall(SYS_set_robust_list, &robust_head_, sizeof(robust_head_)) != 0) refuse_for_errno("set_robust_list");

  for (std::uint32_t slot = 1; slot < kProcessSlots; ++slot) {
    const std::uint32_t incarnation = fabric_.slot(slot).incarnation.load();
    if ((incarnation & FUTEX_OWNER_DIED) != 0 && try_claim_slot(slot, incarnation)) {
      fabric_.slot(slot).incarnation.store(0);
    }
  }
  // Slots are handed out round robin, so that each slot stays unused for as long as possible between two owners.
  for (std::uint32_t tries = 0; tries < 2 * kProcessSlots; ++tries) {
    const std::uint32_t slot = fabric_.header().next_slot.fetch_add(1) % kProcessSlots;
    if (slot == 0 || !try_claim_slot(slot, 0)) continue;
    ProcessSlot& own = fabric_.slot(slot);
    own.pid.store(::getpid());
    own.pid_namespace.store(own_pid_namespace());
    own.incarnation.store(static_cast<std::uint32_t>(::gettid()));
    slot_ = slot;
    return;
  }
  refuse(EUSERS, "255 processes have a mock device open already, which is all that one fabric holds");
}

void Agent::subscribe(Topic topic, Client& client) { clients_[static_cast<std::size_t>(topic)].insert(&client); }

void Agent::unsubscribe(Topic topic, Client& client) {
  clients_[static_cast<std::size_t>(topic)].erase(&client);
  const std::lock_guard lock(timers_mutex_);
  timers_.erase({client.due_, &client});
  // This is earlier than any requested time, so wake_at() ignores the client from now on.
  client.due_ = Clock::time_point::min();
}

void Agent::watch(std::uint32_t slot, std::uint32_t incarnation) {
  if (slot == slot_) return;
  if (watched_peers_.empty()) fabric_.slot(slot_).wake();
  watched_peers_[slot] = incarnation;
}

void Agent::wake_at(Client& client, Clock::time_point time) {
  const std::lock_guard lock(timers_mutex_);
  if (time >= client.due_) return;
  timers_.erase({client.due_, &client});
  client.due_ = time;
  const auto timer = timers_.emplace(time, &client).first;
  if (timer == timers_.begin() && std::this_thread::get_id() != thread_.get_id()) fabric_.slot(slot_).wake();
}

Agent::Client* Agent::next_due_client() {
  const std::lock_guard lock(timers_mutex_);
  if (timers_.empty() || timers_.begin()->first > Clock::now()) return nullptr;
  Client* client = timers_.extract(timers_.begin()).value().second;
  client->due_ = Clock::time_point::max();
  return client;
}

Clock::time_point Agent::next_deadline() {
  const auto check = watched_peers_.empty() ? Clock::time_point::max() : Clock::now() + kDeathCheckInterval;
  const std::lock_guard lock(timers_mutex_);
  return timers_.empty() ? check : std::min(check, timers_.begin()->first);
}

bool Agent::forget_dead_peers() {
  const auto is_dead = [this](const auto& peer) { return fabric_.slot(peer.first).incarnation.load() != peer.second; };
  return std::erase_if(watched_peers_, is_dead) != 0;
}

void Agent::run() {
  auto deadline = Clock::time_point::max();
  while (!stopping_.load()) {
    const std::uint32_t notified = fabric_.slot(slot_).wait_for_notification(deadline);
    const std::lock_guard lock(control_);
    const bool peer_died = forget_dead_peers();
    for (std::size_t topic = 0; topic < kTopicCount; ++topic) {
      if (!peer_died && (notified & ProcessSlot::bit(static_cast<Topic>(topic))) == 0) continue;
      for (Client* client : clients_[topic]) {
        if (peer_died) {
          client->on_peer_death();
        } else {
          client->service();
        }
      }
    }
    // The loop is bounded, so that many short timers cannot keep the program from getting the control lock.
    for (int served = 0; served < 64; ++served) {
      Client* client = next_due_client();
      if (client == nullptr) break;
      client->service();
    }
    deadline = next_deadline();
  }
}

}  // namespace cqpoll::mock
