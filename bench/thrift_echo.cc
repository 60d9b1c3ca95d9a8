// A Thrift call on shared memory and on Thrift's own sockets. Every thread sleeps while it waits.
#include <thrift/transport/TBufferTransports.h>
#include <thrift/transport/TServerSocket.h>
#include <thrift/transport/TSocket.h>

#include "bench/two_sides.h"
#include "cqpoll/thrift.h"
#include "examples/mirror_handler.h"

namespace cqpoll::bench {
namespace {

namespace wire = apache::thrift::transport;

void call(Side& side, const std::shared_ptr<wire::TTransport>& socket) {
  socket->open();
  example::MirrorClient client = example::make_client(socket);
  for (std::string text(kSize, 'x'), reflection; side.goes_on();) client.reflect(reflection, text);
}

void serve_on_cqpoll(Side& side) {
  const Runtime runtime({{side.sleeping_poller()}});
  const auto listener =
      std::make_shared<thrift::ServerSocket>(Transport(runtime, {.backend = Backend::shm}), "127.0.0.1:0");
  listener->listen();
  side.announce(listener->address());
  example::make_server(listener).serve();
}

void call_on_cqpoll(Side& side) {
  const Runtime runtime({{side.sleeping_poller()}});
  call(side, std::make_shared<thrift::Socket>(Transport(runtime, {.backend = Backend::shm}), side.address()));
}

void serve_on_tcp(Side& side) {
  const auto listener = std::make_shared<wire::TServerSocket>("127.0.0.1", 0);
  listener->setListenCallback([&side, listening = listener.get()](int socket) {
    ::listen(socket, 1);  // Thrift does so only after this
    side.announce(listening->getPort());
  });
  example::make_server(listener, std::make_shared<wire::TBufferedTransportFactory>()).serve();
}

void call_on_tcp(Side& side) {
  call(side, std::make_shared<wire::TBufferedTransport>(std::make_shared<wire::TSocket>("127.0.0.1", side.port())));
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  return run(argc, argv, {{"shm", {serve_on_cqpoll, call_on_cqpoll}}, {"tcp", {serve_on_tcp, call_on_tcp}}});
}
