// Echoes 64 bytes on one stream, while the client keeps messages of 64 MiB queued on another. The server drops those.
//
//   small_beside_large [--urma_*] alone|beside|behind SECONDS      `behind` puts both on one stream
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <future>

#include "bench/two_sides.h"

namespace cqpoll::bench {
namespace {

constexpr std::size_t kLarge = 64 << 20;
constexpr unsigned kSmallStream = 1;

TransportOptions roomy_options() {
  TransportOptions options = transport_options_from_flags();
  options.send_queue_bytes = 4 * kLarge;
  return options;
}

// An empty message confirms a large one.
void serve(Side& side) {
  const Runtime runtime({{side.poller()}});
  const Transport transport(runtime, roomy_options());
  const Listener listener = transport.listen("127.0.0.1:0", [](Connection& client, Message message) {
    client.send_on(kSmallStream, message.size() == kSize ? std::move(message) : Message());
  });
  side.announce(listener.address());
  ::pause();
}

// The measurement begins once the pool has grown to hold the large messages.
void call(Side& side, std::optional<unsigned> large_stream) {
  constexpr int kWarmUp = 6;
  const Message large(std::vector<std::byte>(large_stream ? kLarge : 0));
  const std::array<std::byte, kSize> small{};
  std::promise<Error> ended;
  int confirmed = large_stream ? 0 : kWarmUp;
  const auto on_open = [&](Connection& server) {
    for (int queued = 0; large_stream && queued < 2; ++queued) server.send_on(*large_stream, large.share());
    server.send_on(kSmallStream, Message(small));
  };
  const auto on_message = [&](Connection& server, const Message& reply) {
    if (reply.empty()) {
      if (++confirmed > kWarmUp) side.count_bytes(kLarge);
      server.send_on(large_stream.value_or(0), large.share());
    } else if (confirmed < kWarmUp || side.goes_on()) {
      server.send_on(kSmallStream, Message(small));
    } else {
      server.abort();
    }
  };
  const Runtime runtime({{side.poller()}});
  const Transport transport(runtime, roomy_options());
  const Connection connection = transport.connect(
      side.address(), {.on_open = on_open, .on_message = on_message, .on_close = [&](Connection&, const Error& error) {
                         ended.set_value(error);
                       }});
  if (const Error error = ended.get_future().get(); error.code() != Errc::aborted) throw Error(error);
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return run(argc, argv,
             {{"alone", {serve, [](Side& side) { call(side, std::nullopt); }}},
              {"beside", {serve, [](Side& side) { call(side, 0); }}},
              {"behind", {serve, [](Side& side) { call(side, kSmallStream); }}}});
}
