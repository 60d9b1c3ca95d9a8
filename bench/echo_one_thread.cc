// A 64-byte echo with both ends on one hand-driven poller. Nothing spins or waits, so the instructions that it takes
// are the same on every run; bench/costs.py counts them.
//
//   echo_one_thread ROUND_TRIPS [DEPTH]
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "cqpoll/transport.h"

namespace {

// Not inlined, so that callgrind can count this alone.
[[gnu::noinline]] void measured_echoes(cqpoll::Poller& poller, const long& round_trips_left) {
  while (round_trips_left > 0) poller.poll_once();
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace cqpoll;
  const long wanted = argc == 2 || argc == 3 ? std::atol(argv[1]) : 0;
  const long depth = argc == 3 ? std::atol(argv[2]) : 1;
  if (wanted <= 0 || depth <= 0) throw std::runtime_error("usage: echo_one_thread ROUND_TRIPS [DEPTH]");

  const Runtime runtime({.groups = {}});
  Poller poller({.use_polling = true});
  const Transport transport(runtime, {poller.handle()});
  const Listener server = transport.listen("127.0.0.1:0", [](Connection&) {
    return Handlers{.on_message = [](Connection& peer, Message request) { peer.send(std::move(request)); }};
  });

  const std::array<std::byte, 64> request{};
  long left = 10'000;  // to warm up
  Error failure;
  const auto send_next = [&](Connection& peer, const Message& /*reply*/) {
    --left;
    peer.send(Message(request));
  };
  const auto give_up = [&](Connection&, const Error& error) {
    failure = error;
    left = 0;
  };
  const Connection client = transport.start_connect(server.address(), {.on_message = send_next, .on_close = give_up});
  for (long sent = 0; sent < depth; ++sent) client.send(Message(request));
  while (left > 0) poller.poll_once();
  left = failure ? 0 : wanted;
  ::getppid();  // marks the measured part in a trace of system calls
  measured_echoes(poller, left);
  ::getppid();
  if (failure) throw Error(failure);
} catch (const std::exception& error) {
  std::fprintf(stderr, "echo_one_thread: %s\n", error.what());
  return 1;
}
