// ending_subject ADAPTER ENDING ADDRESS BYTES: connects through one adapter, starts an operation that waits for the
// peer, sends that many bytes, and at once ends in the given way. endings_test.cc is the peer, and runs each pair.
#include <sys/wait.h>

#include <boost/asio/write.hpp>
#include <future>
#include <map>

#include "cqpoll/asio.h"
#include "cqpoll/protobuf.h"
#include "cqpoll/thrift.h"
#include "examples/echo_service.h"
#include "tests/transport/peers.h"

namespace {

using namespace cqpoll;
using namespace cqpoll::test;

const pid_t first_process = ::getpid();
std::atomic<bool> wait_has_ended{false};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "ending_subject: %s\n", what);
  std::_Exit(99);
}

void on_end_of_wait() {
  require(::getpid() == first_process, "a completion of the parent's ran in the child");
  wait_has_ended = true;
}

// The members are in the order in which a program would make them. Whatever an ending leaves is destroyed at exit.
struct Program {
  void drive() {
    if (poller) poller->poll_once();
    io.restart();
    io.poll();
  }

  std::optional<Runtime> runtime{RuntimeOptions{{group_options(Waiting::event)}}};
  boost::asio::io_context io;
  std::optional<Poller> poller;
  std::optional<asio::Driver> driver;
  std::optional<Transport> transport;
  std::shared_ptr<void> object;  // the adapter's own
  std::function<void(const std::string&)> send;
  std::function<void()> block_until_wait_ends;  // only for an adapter whose calls block
};

template <Wire wire>
void use_connection(Program& program, const std::string& address) {
  const auto connection = std::make_shared<Connection>(program.transport->start_connect(
      address, {.on_close = [](Connection&, const Error&) { on_end_of_wait(); }}, {.wire = wire}));
  require(comes_true([&] { return program.drive(), !connection->info().backend.empty(); }), "it does not open");
  program.object = connection;
  program.send = [&connection = *connection](const std::string& bytes) {
    const auto size = static_cast<std::uint32_t>(bytes.size());
    const std::string frame_header{
        'P', 'R', 'P', 'C', 0, static_cast<char>(size >> 16), static_cast<char>(size >> 8), static_cast<char>(size),
        0,   0,   0,   0};
    connection.send(wire == Wire::brpc ? frame_header + bytes : bytes);
  };
}

void use_stream(Program& program, const std::string& address) {
  static char byte = 0;
  const auto stream = std::make_shared<asio::Stream>(program.io, *program.transport);
  stream->connect(address);
  stream->async_read_some(boost::asio::buffer(&byte, 1), [](auto, auto) { on_end_of_wait(); });
  program.object = stream;
  program.send = [&stream = *stream](const std::string& bytes) {
    boost::asio::write(stream, boost::asio::buffer(bytes));
  };
}

void use_channel(Program& program, const std::string& address) {
  const auto channel = std::make_shared<rpc::Channel>(*program.transport, address);
  require(comes_true([&] { return !channel->info().backend.empty(); }), "it does not open");
  program.object = channel;
  program.send = [&channel = *channel](const std::string& bytes) {
    static auto* const reply = new example::Text;
    example::Text request;
    request.set_text(bytes);
    example::Echoing::Stub(&channel).Echo(nullptr, &request, reply, google::protobuf::NewCallback(on_end_of_wait));
  };
  program.send("");
}

void use_socket(Program& program, const std::string& address) {
  const auto socket = std::make_shared<thrift::Socket>(*program.transport, address);
  socket->open();
  program.object = socket;
  program.send = [&socket = *socket](const std::string& bytes) {
    socket.write(reinterpret_cast<const std::uint8_t*>(bytes.data()), static_cast<std::uint32_t>(bytes.size()));
    socket.flush();
  };
  program.block_until_wait_ends = [&socket = *socket] {
    if (!socket.peek()) on_end_of_wait();
  };
}

// Returns the poller that carries the connection.
PollerHandle start(Program& program, const std::string& adapter, const std::string& address) {
  PollerHandle poller = program.runtime->group().pollers()[0];
  if (adapter == "own_poller") poller = program.poller.emplace().handle();
  if (adapter == "asio_driver") poller = program.driver.emplace(program.io).poller();
  // The linger time is long, so that a slow machine delivers everything. It is never used up.
  program.transport.emplace(*program.runtime, std::vector{poller}, on_path_under_test({.linger = kPatience}));
  const std::map<std::string, void (*)(Program&, const std::string&)> adapters{
      {"connection", use_connection<Wire::cqpoll>},
      {"own_poller", use_connection<Wire::cqpoll>},
      {"brpc_wire", use_connection<Wire::brpc>},
      {"asio", use_stream},
      {"asio_driver", use_stream},
      {"protobuf", use_channel},
      {"thrift", use_socket}};
  adapters.at(adapter)(program, address);
  return poller;
}

// A sanitizer's allocator has locks that it does not take around a fork, so the child is made while all is quiet.
void fork_a_child_that_exits(Program& program) {
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(kPatience.count());
    std::exit(0);
  }
  int status = -1;
  require(::waitpid(child, &status, 0) == child && status == 0, "the child did not exit cleanly");
  program.drive();
  require(!wait_has_ended, "the child disturbed the parent");
}

// Each letter stands for an object.
void destroy_in_order(Program& program, std::string_view letters) {
  for (const char letter : letters) {
    if (letter == 'o') program.object.reset();
    if (letter == 't') program.transport.reset();
    if (letter == 'r') program.runtime.reset();
    if (letter == 'p') program.poller.reset(), program.driver.reset();
  }
}

}  // namespace

// A child has lost the threads whose stacks pointed to their allocations.
extern "C" int __lsan_is_turned_off() { return ::getpid() != first_process ? 1 : 0; }

int main(int argc, char** argv) try {
  require(argc == 5, "usage: ending_subject ADAPTER ENDING ADDRESS BYTES");
  const std::string ending = argv[2];
  static const std::string bytes(std::stoul(argv[4]), 'x');
  static Program program;
  const PollerHandle poller = start(program, argv[1], argv[3]);
  if (ending == "fork") fork_a_child_that_exits(program);

  program.send(bytes);
  if (ending == "stop") {
    program.runtime->stop();
    if (program.block_until_wait_ends) program.block_until_wait_ends();
    require(comes_true([] { return program.drive(), wait_has_ended.load(); }), "what was waiting goes on waiting");
  } else if (ending == "exit_on_another_thread") {
    std::thread([] { std::exit(0); }).join();
  } else if (ending == "exit_in_a_callback") {
    poller.post([] { std::exit(0); });
    if (program.poller || program.driver) {
      for (;;) program.drive();
    }
    for (;;) ::pause();
  } else if (ending.starts_with("destroy_")) {
    destroy_in_order(program, ending.substr(sizeof("destroy")));
  }
} catch (const std::exception& error) {
  require(false, error.what());
}
