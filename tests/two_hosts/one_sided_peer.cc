// One side of one-sided traffic between two hosts, for tools/test-two-hosts.sh. It takes the --urma_* flags.
//
//   one_sided_peer serve ADDRESS    exposes memory until it is killed, to one active client at a time
//   one_sided_peer once ADDRESS     reads and writes that memory at several sizes, and checks every byte
//   one_sided_peer repeat ADDRESS   does so until it fails, and prints a line for each round
//   one_sided_peer idle ADDRESS     sends nothing, and fails when the connection ends
//
// A client has no deadline of its own, so only the transport can tell it that the server is unreachable.
#include <cqpoll/flags.h>
#include <gflags/gflags.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <random>
#include <sstream>

namespace {

constexpr std::size_t kExposedBytes = 700'000;  // more than two of the longest operations on the wire
constexpr std::size_t kOffset = 1001;

// No stretch of the result repeats another, so a packet in the wrong place shows.
std::string random_bytes(std::size_t size, unsigned seed) {
  std::minstd_rand random(seed);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

std::span<std::byte> bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

// The server answers each request with "ok" or with what is wrong:
//   fill SEED SIZE    puts random_bytes() at kOffset, and zeros around them
//   done              reuses the memory, which the client has finished reading, by zeroing it
//   check SEED SIZE   compares the memory with what `fill` would put there
std::string answer(const std::string& request, std::string& exposed) {
  std::string verb;
  unsigned seed = 0;
  std::size_t size = 0;
  std::istringstream(request) >> verb >> seed >> size;
  if (size > kExposedBytes - kOffset) return "the size is too large";

  std::string image(kExposedBytes, '\0');
  image.replace(kOffset, size, random_bytes(size, seed));
  if (verb == "check") return exposed == image ? "ok" : "the server does not have the written bytes";
  if (verb != "fill" && verb != "done") return "the request is unknown";
  image.copy(exposed.data(), exposed.size());
  return "ok";
}

[[noreturn]] void serve(const cqpoll::Transport& transport, const std::string& address) {
  std::string exposed(kExposedBytes, '\0');
  const cqpoll::Exposure exposure = transport.expose(bytes_of(exposed), cqpoll::Access::read_write);
  const auto on_message = [&](cqpoll::Connection& client, const cqpoll::Message& request) {
    if (client.send(answer(request.to_string(), exposed))) client.abort();
  };
  const cqpoll::Listener listener = transport.listen(address, on_message, {.data = exposure.key()});
  std::cout << "listening on " << listener.address() << std::endl;
  for (;;) ::pause();
}

// Counts the replies and the ends of operations, which the poller reports and the main thread waits for.
class Outcomes {
 public:
  void add_success() {
    const std::lock_guard lock(mutex_);
    ++successes_;
    changed_.notify_one();
  }

  void add_failure(const std::string& what) {
    const std::lock_guard lock(mutex_);
    if (first_failure_.empty()) first_failure_ = what;
    changed_.notify_one();
  }

  // Waits for `count` more successes. Throws after any failure.
  void await(int count) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return successes_ >= count || !first_failure_.empty(); });
    if (!first_failure_.empty()) throw std::runtime_error(first_failure_);
    successes_ -= count;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int successes_ = 0;
  std::string first_failure_;
};

// An operation may end after the Client has gone, so `outcomes` and `buffer` must outlive the runtime.
class Client {
 public:
  Client(const cqpoll::Transport& transport, const std::string& address, Outcomes& outcomes, std::string& buffer)
      : outcomes_(outcomes), buffer_(buffer), memory_(transport.register_memory(bytes_of(buffer))) {
    const auto on_message = [&outcomes](cqpoll::Connection&, const cqpoll::Message& reply) {
      const std::string text = reply.to_string();
      text == "ok" ? outcomes.add_success() : outcomes.add_failure(text);
    };
    const auto on_close = [&outcomes](cqpoll::Connection&, const cqpoll::Error& error) {
      outcomes.add_failure(error ? connection_failure(error) : "the server closed the connection");
    };
    server_ = transport.connect(address, {.on_message = on_message, .on_close = on_close});
    key_ = server_.info().peer_data;
    std::cout << "connected over " << server_.info().backend << std::endl;
  }

  void run_round() {
    for (const std::size_t size : {std::size_t{1}, std::size_t{4097}, kExposedBytes - kOffset}) {
      check_read(size);
      check_write(size);
    }
  }

 private:
  static std::string connection_failure(const cqpoll::Error& error) {
    return std::string("the connection failed: ") + error.what();
  }

  // "done" is sent while the read is in flight, and must not reach the server until the read has its bytes.
  void check_read(std::size_t size) {
    require_accepted(server_.send(request("fill", ++seed_, size)));
    outcomes_.await(1);
    std::ranges::fill(buffer_, '\0');
    require_accepted(server_.read(key_, kOffset, memory_, bytes_of(buffer_).first(size), on_done()));
    require_accepted(server_.send("done"));
    outcomes_.await(2);
    if (buffer_ != random_bytes(size, seed_) + std::string(buffer_.size() - size, '\0'))
      throw std::runtime_error("a read of " + std::to_string(size) + " bytes brought the wrong bytes");
  }

  // "check" is sent while the write is in flight, and must arrive after the written bytes.
  void check_write(std::size_t size) {
    random_bytes(size, ++seed_).copy(buffer_.data(), size);
    require_accepted(server_.write(key_, kOffset, memory_, bytes_of(buffer_).first(size), on_done()));
    require_accepted(server_.send(request("check", seed_, size)));
    outcomes_.await(2);
  }

  static std::string request(const std::string& verb, unsigned seed, std::size_t size) {
    return verb + ' ' + std::to_string(seed) + ' ' + std::to_string(size);
  }

  // A connection that has ended reports its own cause, through on_close.
  void require_accepted(std::error_code refusal) const {
    if (refusal && server_.is_open()) throw std::system_error(refusal);
  }

  cqpoll::Connection::Done on_done() const {
    return [&outcomes = outcomes_](const cqpoll::Error& error) {
      error ? outcomes.add_failure(connection_failure(error)) : outcomes.add_success();
    };
  }

  Outcomes& outcomes_;
  std::string& buffer_;
  cqpoll::Memory memory_;
  cqpoll::Connection server_;
  std::string key_;
  unsigned seed_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const std::string mode = argc == 3 ? argv[1] : "";
  if (mode != "serve" && mode != "once" && mode != "repeat" && mode != "idle")
    throw std::runtime_error("usage: one_sided_peer serve|once|repeat|idle ADDRESS");

  Outcomes outcomes;
  std::string buffer(kExposedBytes, '\0');
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  if (mode == "serve") serve(transport, argv[2]);

  Client client(transport, argv[2], outcomes, buffer);
  if (mode == "idle") outcomes.await(1);  // nothing was asked, so this can only throw
  do {
    client.run_round();
    std::cout << "every byte was read and written correctly" << std::endl;
  } while (mode == "repeat");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
