// Times the op queue, its gate, the pool and the ring, each by itself and beside the usual way to do its job.
#include <benchmark/benchmark.h>

#include <deque>
#include <mutex>
#include <queue>
#include <thread>

#include "cqpoll/message.h"
#include "cqpoll/poller.h"
#include "transport/memory/ring.h"

namespace {

using benchmark::State;

struct Nothing final : cqpoll::Task {
  void run() noexcept override {}
};

void op_queue(State& state) {
  cqpoll::Poller poller({.use_polling = true});
  const cqpoll::PollerHandle handle = poller.handle();
  std::vector<Nothing> tasks(static_cast<std::size_t>(state.range()));
  while (state.KeepRunningBatch(state.range())) {
    for (Nothing& task : tasks) handle.post(task);
    poller.poll_once();
  }
}
BENCHMARK(op_queue)->Arg(1)->Arg(32);

void op_queue_of_mutex_and_deque(State& state) {
  std::mutex mutex;
  std::deque<cqpoll::Task*> queue;
  std::deque<cqpoll::Task*> taken;
  std::vector<Nothing> tasks(static_cast<std::size_t>(state.range()));
  while (state.KeepRunningBatch(state.range())) {
    for (Nothing& task : tasks) {
      const std::lock_guard lock(mutex);
      queue.push_back(&task);
    }
    std::unique_lock lock(mutex);
    taken.swap(queue);
    lock.unlock();
    for (; !taken.empty(); taken.pop_front()) taken.front()->run();
  }
}
BENCHMARK(op_queue_of_mutex_and_deque)->Arg(1)->Arg(32);

void gate_refuses_after_stop(State& state) {
  const cqpoll::PollerHandle stopped = cqpoll::Poller().handle();
  for (Nothing task; state.KeepRunning();) benchmark::DoNotOptimize(stopped.post(task));
}
BENCHMARK(gate_refuses_after_stop);

void idle_turn(State& state) {
  for (cqpoll::Poller poller({.use_polling = true}); state.KeepRunning();) benchmark::DoNotOptimize(poller.poll_once());
}
BENCHMARK(idle_turn);

void pool(State& state) {
  while (state.KeepRunning())
    benchmark::DoNotOptimize(cqpoll::Message().extend(static_cast<std::size_t>(state.range())));
}
BENCHMARK(pool)->Arg(64)->Arg(8192);

void pool_of_malloc(State& state) {
  while (state.KeepRunning()) {
    const auto bytes = std::make_unique_for_overwrite<std::byte[]>(static_cast<std::size_t>(state.range()));
    benchmark::DoNotOptimize(bytes.get());
  }
}
BENCHMARK(pool_of_malloc)->Arg(64)->Arg(8192);

// Fills a queue with that many messages and empties it again, as a connection's send queue does in one turn.
template <class Queue>
void push_and_pop(State& state) {
  Queue queue;
  while (state.KeepRunningBatch(state.range())) {
    for (auto left = state.range(); left > 0; --left) queue.push(cqpoll::Message());
    for (; !queue.empty(); queue.pop()) benchmark::DoNotOptimize(queue.front());
  }
}
BENCHMARK(push_and_pop<cqpoll::detail::Ring<cqpoll::Message>>)->Name("ring")->Arg(100);
BENCHMARK(push_and_pop<std::queue<cqpoll::Message>>)->Name("ring_of_deque")->Arg(100);

}  // namespace

// A thread is started first, because libc's locks and malloc take short cuts in a process that has never had a thread.
int main(int argc, char** argv) {
  std::thread([] {}).join();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
