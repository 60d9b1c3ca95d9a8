#pragma once

#include <optional>
#include <random>
#include <string>

#include "cqpoll/transport.h"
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

// A runtime and a transport of its own, like a process.
struct Host {
  explicit Host(Waiting waiting, const TransportOptions& options = {}, std::size_t pollers = 1)
      : runtime([&] {
          PollerGroupOptions group = group_options(waiting);
          group.pollers = pollers;
          return RuntimeOptions{{group}};
        }()),
        transport(runtime, options) {}

  Listener listen(Observer& observer) const {
    return transport.listen(kAnyPort, [&observer](Connection&) { return observer.handlers(); });
  }
  Listener echo() const {
    return transport.listen(kAnyPort, [](Connection& peer, Message message) { peer.send(std::move(message)); });
  }

  Runtime runtime;
  Transport transport;
};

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
