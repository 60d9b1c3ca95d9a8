#include <sys/socket.h>

#include <array>
#include <future>

#include "runtime/system.h"
#include "tools/cqpoll/doctor/findings.h"

namespace cqpoll::tool {
namespace {

OpenSocket socket_to(const Listener& listener) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw detail::system_failure("socketpair");
  detail::UniqueFd own_end(ends[0]);
  listener.adopt({ends[1]});
  return {own_end.release()};
}

}  // namespace

// A transport connects to itself, and echoes a small message and one of several packets.
SelfTest test_loopback(TransportOptions options, const std::optional<std::string>& address) try {
  options.peer_timeout = std::min<std::chrono::milliseconds>(options.peer_timeout, std::chrono::seconds(4));
  std::string sent(std::min<std::size_t>(256 * 1024, options.max_message_size), '\0');
  for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = static_cast<char>(i % 251);
  const std::string expected = sent.substr(0, 64) + sent;
  options.send_queue_bytes = std::max(options.send_queue_bytes, 8 * expected.size() + 1024);

  std::string echoed;
  int echoes = 0;
  std::promise<Error> ended;
  Runtime runtime({{{.spin_for = {}, .pin = false}}});
  const Transport transport(runtime, options);
  const auto on_accept = [](Connection&) {
    return Handlers{.on_message = [](Connection& peer, Message message) { peer.send(std::move(message)); }};
  };
  const Listener listener = address ? transport.listen(*address, on_accept) : transport.listen(on_accept);
  const Handlers handlers{.on_message =
                              [&](Connection& self, const Message& message) {
                                echoed += message.to_string();
                                if (++echoes == 2) self.close();
                              },
                          .on_close = [&](Connection&, const Error& error) { ended.set_value(error); }};
  const Connection connection =
      address ? transport.connect(listener.address(), handlers) : transport.connect(socket_to(listener), handlers);
  connection.send(std::string_view(sent).substr(0, 64));
  connection.send(sent);
  std::future<Error> end = ended.get_future();
  if (end.wait_for(std::chrono::seconds(20)) != std::future_status::ready) return {"no echo came within 20 s", true};
  if (const Error error = end.get()) throw Error(error);
  return {echoed == expected ? "" : "the bytes that came back are not those that were sent"};
} catch (const Error& error) {
  return {error.what(), error.code() == Errc::timed_out || error.code() == Errc::peer_lost};
}

}  // namespace cqpoll::tool
