// A plug-in that links the static library and hides nothing of it. The tests load two copies.
#include <array>
#include <future>

#include "cqpoll/transport.h"

// Makes and frees messages on the caller's thread, whose cache of blocks the two copies must not share.
extern "C" bool echo_once() {
  static const cqpoll::Runtime runtime;
  static const cqpoll::Transport transport(runtime);
  const cqpoll::Listener listener = transport.listen(
      "127.0.0.1:0", [](cqpoll::Connection& peer, cqpoll::Message message) { peer.send(std::move(message)); });
  const std::string text(60'000, 'x');
  const std::array requests{cqpoll::Message(text), cqpoll::Message(text)};

  std::promise<std::string> reply;
  const cqpoll::Connection connection = transport.connect(
      listener.address(),
      {.on_message = [&](cqpoll::Connection&, const cqpoll::Message& message) { reply.set_value(message.to_string()); },
       .on_close = [&](cqpoll::Connection&, const cqpoll::Error&) { reply.set_value(""); }});
  connection.send(requests[0].share());
  return reply.get_future().get() == text;
}
