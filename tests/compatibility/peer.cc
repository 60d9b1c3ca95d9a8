// One side of a conversation between two versions of cqpoll. It is built on the last release too, so it may use only
// that release's API, or must ask whether there is more.
//
//   compatibility_peer serve             prints its addresses on one line, and serves until its input ends
//   compatibility_peer call ADDRESS...   takes those addresses, and prints one line for the outcome of each step
#include <cqpoll/flags.h>
#include <cqpoll/protobuf.h>
#include <gflags/gflags.h>

#include <future>
#include <iostream>

#include "examples/echo_service.h"

namespace {

constexpr std::size_t kExposedBytes = 700'000;  // more than two of the longest operations on the wire
constexpr std::size_t kOffset = 1000;

std::string patterned_text(std::size_t size, char first_letter) {
  std::string text(size, ' ');
  for (std::size_t index = 0; index < size; ++index) text[index] = static_cast<char>(first_letter + index % 23);
  return text;
}

std::span<std::byte> bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

const char* compare(const std::string& found, const std::string& expected) {
  return found == expected ? "same" : "different";
}

// The example's service, except that the request "fail" fails.
class FailingEchoService final : public example::Echoing {
  void Echo(google::protobuf::RpcController* controller, const example::Text* request, example::Text* response,
            google::protobuf::Closure* done) override {
    if (request->text() == "fail") {
#if __has_include(<cqpoll/method_stats.h>)
      // The first release must get the same failure, without what it does not know.
      static_cast<cqpoll::rpc::Controller*>(controller)->response_metadata()["key"] = "value";
      static_cast<cqpoll::rpc::Controller*>(controller)->fail(7, "failed on request");
#else
      controller->SetFailed("failed on request");
#endif
      done->Run();
      return;
    }
    static_cast<example::Echoing&>(echo_).Echo(controller, request, response, done);
  }

  example::EchoService echo_;
};

void serve(const cqpoll::Transport& transport) {
  FailingEchoService service;
  const cqpoll::rpc::Server echo_server(transport, "127.0.0.1:0", {&service}, cqpoll::rpc::kInline);
  const cqpoll::rpc::Server empty_server(transport, "127.0.0.1:0", {}, cqpoll::rpc::kInline);

  // The hello carries the key. Any message is answered with what the exposed memory holds by then.
  std::string exposed = patterned_text(kExposedBytes, 'a');
  const cqpoll::Exposure exposure = transport.expose(bytes_of(exposed), cqpoll::Access::read_write);
  const auto send_contents = [&](cqpoll::Connection& connection, cqpoll::Message) {
    if (connection.send(exposed)) connection.abort();
  };
  const cqpoll::Listener memory_server = transport.listen("127.0.0.1:0", send_contents, {.data = exposure.key()});

  std::cout << echo_server.address() << ' ' << empty_server.address() << ' ' << memory_server.address() << std::endl;
  std::cin.get();
}

std::string call_echo(cqpoll::rpc::Channel& channel, const std::string& text) {
  cqpoll::rpc::Controller controller;
  controller.set_timeout(std::chrono::minutes(1));
  example::Text request;
  example::Text response;
  request.set_text(text);
  example::Echoing::Stub(&channel).Echo(&controller, &request, &response, nullptr);
  if (!controller.Failed()) return compare(response.text(), text);

  const std::error_code code = controller.error().code();
  if (code == cqpoll::Errc::call_failed) return "call_failed, " + controller.ErrorText();
  if (code == cqpoll::Errc::no_such_method && !controller.may_have_run()) return "no_such_method, not run";
  return "unexpected error, " + controller.ErrorText();
}

void make_calls(const cqpoll::Transport& transport, const char* echo_address, const char* empty_address) {
  cqpoll::rpc::Channel channel(transport, echo_address);
  std::cout << "failing call: " << call_echo(channel, "fail") << '\n';
  std::cout << "empty call: " << call_echo(channel, "") << '\n';
  std::cout << "small call: " << call_echo(channel, patterned_text(64, 'a')) << '\n';
  std::cout << "large call: " << call_echo(channel, patterned_text(3'000'000, 'a')) << '\n';
  std::cout << "back end of calls: " << channel.info().backend << '\n';

  cqpoll::rpc::Channel to_empty_server(transport, empty_address);
  std::cout << "refused call: " << call_echo(to_empty_server, "hello") << '\n';
}

// Starts a read or write with `start(done)`, and waits for its end. Throws if it is refused or fails.
template <class Start>
void await_operation(Start start) {
  const auto outcome = std::make_shared<std::promise<cqpoll::Error>>();
  if (const std::error_code refusal = start([outcome](const cqpoll::Error& error) { outcome->set_value(error); }))
    throw std::system_error(refusal);
  if (const cqpoll::Error error = outcome->get_future().get()) throw cqpoll::Error(error);
}

void read_and_write(const cqpoll::Transport& transport, const char* address) {
  const std::string original = patterned_text(kExposedBytes, 'a');
  const std::string replacement = patterned_text(kExposedBytes - kOffset, 'A');
  std::string local(replacement.size(), ' ');
  const cqpoll::Memory memory = transport.register_memory(bytes_of(local));

  std::string contents;
  std::promise<cqpoll::Error> closed;
  const auto on_message = [&](cqpoll::Connection& connection, const cqpoll::Message& message) {
    contents = message.to_string();
    connection.close();
  };
  const auto on_close = [&](cqpoll::Connection&, const cqpoll::Error& error) { closed.set_value(error); };
  const cqpoll::Connection connection = transport.connect(address, {.on_message = on_message, .on_close = on_close});
  const std::string key = connection.info().peer_data;
  std::cout << "back end of operations: " << connection.info().backend << '\n';

  await_operation([&](auto done) { return connection.read(key, kOffset, memory, bytes_of(local), done); });
  std::cout << "read: " << compare(local, original.substr(kOffset)) << '\n';

#if __has_include(<cqpoll/batch.h>)
  // The first release has no batches, but serves them.
  cqpoll::Batch batch;
  batch.pieces.add({1, kOffset + 1, local.size() - 1});
  batch.pieces.add({0, kOffset, 1});
  local.assign(local.size(), ' ');
  await_operation([&](auto done) { return connection.read_batch(key, memory, std::move(batch), done); });
  if (local != original.substr(kOffset)) throw std::runtime_error("a batch has read the wrong bytes");
#endif

  replacement.copy(local.data(), local.size());
  await_operation([&](auto done) { return connection.write(key, kOffset, memory, bytes_of(local), done); });
  if (const std::error_code refusal = connection.send("show")) throw std::system_error(refusal);
  const cqpoll::Error error = closed.get_future().get();
  std::cout << "write: " << compare(contents, original.substr(0, kOffset) + replacement) << '\n';
  std::cout << "close: " << (error ? error.what() : "graceful") << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());
  if (argc == 2 && std::string_view(argv[1]) == "serve") {
    serve(transport);
  } else if (argc == 5 && std::string_view(argv[1]) == "call") {
    make_calls(transport, argv[2], argv[3]);
    read_and_write(transport, argv[4]);
  } else {
    throw std::runtime_error("usage: compatibility_peer serve | call ECHO_ADDRESS EMPTY_ADDRESS MEMORY_ADDRESS");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
