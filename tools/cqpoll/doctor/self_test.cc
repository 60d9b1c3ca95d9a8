#include <future>

#include "tools/cqpoll/doctor/findings.h"

namespace cqpoll::tool {

// A transport connects to itself, and echoes a small message and one of several packets.
SelfTest test_loopback(TransportOptions options) try {
  options.peer_timeout = std::min<std::chrono::milliseconds>(options.peer_timeout, std::chrono::seconds(4));
  std::string sent(std::min<std::size_t>(256 * 1024, options.max_message_size), '\0');
  for (std::size_t i = 0; i < sent.size(); ++i) sent[i] = static_cast<char>(i % 251);
  const std::string expected = sent.substr(0, 64) + sent;
  options.send_queue_bytes = std::max(options.send_queue_bytes, 2 * expected.size() + 1024);

  std::string echoed;
  int echoes = 0;
  std::promise<Error> ended;
  Runtime runtime({{{.spin_for = {}, .pin = false}}});
  const Transport transport(runtime, options);
  const Listener listener =
      transport.listen("127.0.0.1:0", [](Connection& peer, Message message) { peer.send(std::move(message)); });
  const Connection connection = transport.connect(
      listener.address(), {.on_message =
                               [&](Connection& self, const Message& message) {
                                 echoed += message.to_string();
                                 if (++echoes == 2) self.close();
                               },
                           .on_close = [&](Connection&, const Error& error) { ended.set_value(error); }});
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
