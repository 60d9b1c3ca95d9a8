#pragma once

#include <functional>
#include <string>

#include "cqpoll/transport.h"

namespace cqpoll::test {

// An echo service of somebody else's framework.
struct Framework {
  using Call = std::function<std::string(const std::string& text)>;

  // Calls announce() once it listens, and never returns.
  std::function<void(const Transport& transport, const std::string& address)> serve;
  // The call throws if it fails, and connects again the next time.
  std::function<Call(const Transport& transport, const std::string& address)> make_client;
};

void announce(const std::string& address);

Framework http_framework();
Framework websocket_framework();
Framework ssl_framework();

}  // namespace cqpoll::test
