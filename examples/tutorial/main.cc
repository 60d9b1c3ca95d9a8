// A service that factors numbers, and its client. Run it with: cqpoll mock -- example_tutorial 84 4294967295
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <charconv>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <span>

#include "client.h"
#include "service.h"

DEFINE_string(listen, "", "Run only the server, on HOST:PORT, until SIGINT or SIGTERM");
DEFINE_string(connect, "", "Run only the client, against HOST:PORT");

namespace {

constexpr std::chrono::seconds kGrace{10};

std::string factor(const std::string& request) {
  std::uint32_t number = 0;
  const char* const end = request.data() + request.size();
  const auto parsed = std::from_chars(request.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) return "error: expected a number from 0 to 4294967295";

  std::string reply = std::to_string(number) + ":";
  for (std::uint32_t divisor = 2; divisor <= number / divisor; ++divisor) {
    for (; number % divisor == 0; number /= divisor) reply.append(" ").append(std::to_string(divisor));
  }
  if (number > 1) reply.append(" ").append(std::to_string(number));
  return reply;
}

void run_client(const cqpoll::Transport& transport, const std::string& address, std::span<char*> numbers) {
  tutorial::Client client(transport, address);
  for (const char* number : numbers) client.send(number);
  for (const char* number : numbers) {
    const std::optional<std::string> reply = client.receive();
    if (!reply) throw std::runtime_error(std::string("the server stopped before it accepted ") + number);
    std::cout << *reply << '\n';
  }
  client.connection().close();
  client.receive();  // waits for on_close
}

sigset_t block_stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return signals;
}

int run_server(const cqpoll::Transport& transport, const std::string& address) {
  const sigset_t signals = block_stop_signals();  // before the workers start, so that they inherit the mask
  tutorial::Service service(transport, address, factor);
  std::cout << "listening on " << service.address() << std::endl;
  int received = 0;
  sigwait(&signals, &received);
  return service.stop(kGrace) ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const std::span<char*> numbers(argv + 1, argv + argc);

  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  cqpoll::TransportOptions options = cqpoll::transport_options_from_flags();
  options.max_message_size = 4096;  // the default would let a client send requests of 1 GiB
  const cqpoll::Transport transport(runtime, options);

  if (!FLAGS_listen.empty()) return run_server(transport, FLAGS_listen);
  if (!FLAGS_connect.empty()) {
    run_client(transport, FLAGS_connect, numbers);
    return 0;
  }
  tutorial::Service service(transport, "127.0.0.1:0", factor);
  run_client(transport, service.address(), numbers);
  return service.stop(kGrace) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
