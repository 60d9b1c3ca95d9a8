// Streams of large messages that `cqpoll perf` does not have. It takes the --urma_* flags before its two arguments.
//
//   echo, stream, both   64-byte round trips and a stream of 4 MiB messages, on two connections of one poller
//   in_place             the sender writes every byte of each 1 MiB message, and the receiver reads every byte
#include <gflags/gflags.h>

#include <cstring>
#include <future>

#include "bench/two_sides.h"
#include "cqpoll/flags.h"

namespace {

using namespace cqpoll;
using bench::Side;

constexpr int kMessagesInFlight = 2;
constexpr std::chrono::milliseconds kWarmUp{100};

// UCX's copy uses the widest vectors that the processor has, and so may this.
#if defined(__x86_64__)
[[gnu::target_clones("default", "avx2", "avx512f")]]
#endif
std::uint64_t
checksum(std::span<const std::byte> bytes) {
  std::uint64_t sum = 0;
  for (std::size_t offset = 0; offset + sizeof(sum) <= bytes.size(); offset += sizeof(sum)) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[offset], sizeof(word));
    sum += word;
  }
  return sum;
}

// A short message is echoed. A long one is answered with its checksum, or with 0 if it is not to be read.
template <bool reads>
void serve(Side& side) {
  const Runtime runtime({{side.poller()}});
  const Transport transport(runtime, transport_options_from_flags());
  const Listener listener = transport.listen("127.0.0.1:0", [](Connection& client, Message message) {
    if (message.size() != bench::kSize) {
      std::uint64_t sum = 0;
      for (std::size_t index = 0; reads && index < message.piece_count(); ++index)
        sum += checksum(message.piece(index));
      message = Message(std::as_bytes(std::span(&sum, 1)));
    }
    client.send(std::move(message));
  });
  side.announce(listener.address());
  ::pause();
}

// Only its poller uses a client, until run() returns.
class Client {
 public:
  explicit Client(Side& side) : side_(side) {}

  void add_echo() {
    has_echo_ = true;
    add(
        1, [](const Connection& /*server*/) { return Message(std::array<std::byte, bench::kSize>()); }, 0);
  }
  void add_stream(std::size_t size, const std::function<Message(const Connection&)>& make) {
    add(kMessagesInFlight, make, size);
  }
  void run() {
    if (const Error error = ended_.get_future().get()) throw Error(error);
  }

 private:
  void add(int depth, const std::function<Message(const Connection&)>& make, std::size_t streamed) {
    const auto on_open = [=](Connection& server) {
      for (int sent = 0; sent < depth; ++sent) server.send(make(server));
    };
    const auto on_message = [=, this](Connection& server, const Message& /*reply*/) {
      if (has_ended_) return;
      is_warm_ = is_warm_ || Side::Clock::now() > warm_at_;
      if (is_warm_) side_.count_bytes(streamed);
      const bool keeps_time = is_warm_ && (streamed == 0 || !has_echo_.load());
      if (keeps_time && !side_.goes_on()) end({});
      server.send(make(server));
    };
    connections_.push_back(transport_.connect(
        side_.address(), {on_open, on_message, {}, [this](Connection&, const Error& error) { end(error); }}));
  }
  void end(const Error& error) {
    if (!std::exchange(has_ended_, true)) ended_.set_value(error);
  }

  Side& side_;
  std::promise<Error> ended_;
  std::atomic<bool> has_echo_{false};
  bool is_warm_ = false;
  bool has_ended_ = false;
  const Runtime runtime_{{{side_.poller()}}};
  const Transport transport_{runtime_, transport_options_from_flags()};
  const Side::Clock::time_point warm_at_ = (side_.port(), Side::Clock::now() + kWarmUp);
  std::vector<Connection> connections_;
};

template <bool echoes, bool streams>
void call(Side& side) {
  const Message payload(std::string(4 << 20, 'x'));
  Client client(side);
  if (echoes) client.add_echo();
  if (streams) client.add_stream(payload.size(), [&](const Connection& /*server*/) { return payload.share(); });
  client.run();
}

void call_in_place(Side& side) {
  constexpr std::size_t kSize = 1 << 20;
  Client client(side);
  client.add_stream(kSize, [](const Connection& server) {
    Message message;
    while (message.size() < kSize) std::ranges::fill(server.extend(message, kSize - message.size()), std::byte{1});
    return message;
  });
  client.run();
}

}  // namespace

int main(int argc, char** argv) {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  return bench::run(argc, argv,
                    {{"echo", {serve<false>, call<true, false>}},
                     {"stream", {serve<false>, call<false, true>}},
                     {"both", {serve<false>, call<true, true>}},
                     {"in_place", {serve<true>, call_in_place}}});
}
