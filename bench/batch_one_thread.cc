// Batches of scattered pieces, with both ends on one hand-driven poller; bench/bulk.py counts what they cost. It prints
// how often that thread has allocated, apart from the warm-up.
//
//   batch_one_thread write|read PIECES BATCHES DEVICES
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "cqpoll/transport.h"

namespace {

thread_local unsigned long allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* memory = std::malloc(size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept { std::free(memory); }

namespace {

using namespace cqpoll;

constexpr std::size_t kPieceBytes = 4096;

struct Work {
  Poller& poller;
  const Connection& connection;
  const Memory& memory;
  std::string key;
  bool is_read;
  std::vector<std::uint32_t> local_pages;
  std::vector<std::uint32_t> remote_pages;
};

// Making the list of pieces is a part of the cost.
void run_batch(const Work& work) {
  Batch batch{.notice = Message("landed")};
  batch.pieces.add_pages({work.local_pages, kPieceBytes}, {work.remote_pages, kPieceBytes}, kPieceBytes);
  std::optional<Error> outcome;
  const auto call = work.is_read ? &Connection::read_batch : &Connection::write_batch;
  const auto done = [&outcome](const Error& error) { outcome = error; };
  if (const auto refusal = (work.connection.*call)(work.key, work.memory, std::move(batch), done))
    throw std::system_error(refusal);
  while (!outcome) work.poller.poll_once();
  if (*outcome) throw Error(*outcome);
}

// Not inlined, so that callgrind can count this alone.
[[gnu::noinline]] void measured_batches(const Work& work, unsigned long count) {
  for (; count != 0; --count) run_batch(work);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw std::runtime_error("usage: batch_one_thread write|read PIECES BATCHES DEVICES");
  std::vector<std::uint32_t> pages(std::stoul(argv[2]));
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<std::byte> local(pages.size() * kPieceBytes);
  std::vector<std::byte> remote(local.size());

  const Runtime runtime({.groups = {}});
  Poller poller({.use_polling = true});
  const Transport transport(runtime, {poller.handle()},
                            {.device = argv[4],
                             .peer_timeout = std::chrono::minutes(10),
                             .rail_timeout = std::chrono::minutes(1),
                             .allow_emulation = false});
  const Exposure exposure = transport.expose(remote, Access::read_write);
  const Memory memory = transport.register_memory(local);
  const Listener server = transport.listen("127.0.0.1:0", [](Connection&, const Message&) {});
  const Connection client = transport.start_connect(server.address(), {});
  Work work{poller, client, memory, exposure.key(), std::string_view(argv[1]) == "read", pages, pages};
  std::ranges::shuffle(work.remote_pages, std::minstd_rand(static_cast<unsigned>(pages.size())));

  run_batch(work);  // to make a rail
  const auto rails = static_cast<std::size_t>(std::ranges::count(std::string_view(argv[4]), ',')) + 1;
  while (client.is_open() && client.stats().rails.size() < rails) poller.poll_once();
  run_batch(work);  // to warm up
  allocations = 0;
  measured_batches(work, std::stoul(argv[3]));
  std::printf("%lu\n", allocations);
} catch (const std::exception& error) {
  std::fprintf(stderr, "batch_one_thread: %s\n", error.what());
  return 1;
}
