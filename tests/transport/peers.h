#pragma once

#include <optional>
#include <random>
#include <string>

#include "cqpoll/transport.h"
#include "tests/support/paged_text.h"
#include "tests/support/waiting.h"

namespace cqpoll::test {

inline constexpr const char* kAnyPort = "127.0.0.1:0";

inline std::string random_text(std::size_t size, std::uint32_t seed) {
  std::minstd_rand random(seed + 1);
  std::string text(size, '\0');
  for (char& each : text) each = static_cast<char>(random());
  return text;
}

// Everything that a connection's handlers are told.
struct Observer {
  Handlers handlers() {
    return {.on_open = [this](Connection& connection) { opened.put(connection); },
            .on_message = [this](Connection&, Message message) { messages.put(std::move(message)); },
            .on_writable = [this](Connection&) { writable.raise(); },
            .on_close = [this](Connection&, const Error& error) { closed.put(error); }};
  }
  std::string next_text() { return messages.take().to_string(); }

  Mailbox<Message> messages;
  Signal writable;
  Mailbox<Error> closed;
  Mailbox<Connection> opened;  // last, so that the handlers are silenced before the rest goes
};

// CQPOLL_TEST_PATH chooses what the suite runs on: verbs, urma, shm or tcp. With "own" in it, each connection has a
// receive queue of its own.
inline bool path_has(std::string_view word) {
  const char* path = std::getenv("CQPOLL_TEST_PATH");
  return path != nullptr && std::string_view(path).find(word) != std::string_view::npos;
}

inline Backend backend_under_test() {
  if (path_has("shm")) return Backend::shm;
  return path_has("tcp") ? Backend::tcp : path_has("urma") ? Backend::urma : Backend::verbs;
}

inline bool is_on_device() { return !path_has("tcp") && !path_has("shm"); }

inline TransportOptions on_path_under_test(TransportOptions options) {
  options.backend = backend_under_test();
  options.shared_receives = options.shared_receives && !path_has("own");
  return options;
}

struct AsGiven {
  TransportOptions options;
};

// A runtime and a transport of its own, like a process.
struct Host {
  explicit Host(Waiting waiting, const TransportOptions& options = {}, std::size_t pollers = 1)
      : runtime([&] {
          PollerGroupOptions group = group_options(waiting);
          group.pollers = pollers;
          return RuntimeOptions{{group}};
        }()),
        transport(runtime, on_path_under_test(options)) {}
  explicit Host(const AsGiven& given) : runtime({{group_options(Waiting::event)}}), transport(runtime, given.options) {}

  Listener listen(Observer& observer, const ListenOptions& options = {}) const {
    return transport.listen(
        kAnyPort, [&observer](Connection&) { return observer.handlers(); }, options);
  }
  Listener echo() const {
    return transport.listen(kAnyPort, [](Connection& peer, Message message) { peer.send(std::move(message)); });
  }

  Runtime runtime;
  Transport transport;
};

// Whether a message goes to the echo server at `address`, and comes back.
inline testing::AssertionResult echoes(const Host& host, const std::string& address, std::size_t size = 70'000) {
  Observer observer;
  const Connection connection = host.transport.connect(address, observer.handlers());
  connection.send(random_text(size, 9));
  return testing::AssertionResult(observer.next_text() == random_text(size, 9));
}

// One open connection between two hosts.
struct Peers {
  explicit Peers(Waiting waiting, const TransportOptions& for_client = {}, const TransportOptions& for_server = {})
      : client_host(waiting, for_client),
        server_host(waiting, for_server),
        listener(server_host.listen(at_server)),
        client(client_host.transport.connect(listener.address(), at_client.handlers())),
        server(at_server.opened.take()) {
    at_client.opened.take();
  }

  Observer at_client;
  Observer at_server;
  Host client_host;
  Host server_host;
  Listener listener;
  Connection client;
  Connection server;
};

}  // namespace cqpoll::test
