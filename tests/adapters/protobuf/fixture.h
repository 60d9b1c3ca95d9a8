#pragma once

#include "cqpoll/protobuf.h"
#include "examples/echo_service.h"
#include "tests/support/on_mock.h"

namespace cqpoll::test {

using example::Text;
using google::protobuf::Closure;
using std::chrono::milliseconds;

inline constexpr std::size_t kLargeReply = 200'000;

struct Raise final : Closure {
  void Run() override {
    static std::atomic<int> runs{0};
    place = ++runs;
    signal.raise();
  }
  Signal signal;
  std::atomic<int> place{0};  // among all that have run
};

// Echoes a request at once, with two exceptions. The test itself answers the text "wait". The text "block" keeps the
// handler from returning until the test raises `released`. The reply to "large" is padded. A reply has the attachment
// and the metadata of its request.
struct Puppet final : example::Echoing {
  struct Request {
    rpc::Controller* controller;
    Text* response;
    Closure* done;
  };

  void Echo(google::protobuf::RpcController* base, const Text* request, Text* response, Closure* done) override {
    auto* controller = static_cast<rpc::Controller*>(base);
    ++calls;
    if (request->text() == "wait") return waiting.put({controller, response, done});
    if (request->text() == "block") {
      blocks_a_poller = PollerHandle::is_any_current();
      entered.raise();
      released.wait();
    }
    if (request->text() == "large") response->mutable_text()->resize(kLargeReply);
    response->mutable_text()->append(request->text());
    controller->response_attachment() = std::move(controller->request_attachment());
    controller->response_metadata() = controller->request_metadata();
    done->Run();
  }

  Mailbox<Request> waiting;
  Signal entered;
  Signal released;
  std::atomic<bool> blocks_a_poller{false};
  std::atomic<int> calls{0};
};

struct Call {
  struct Extras {
    Message attachment{};
    rpc::Metadata metadata{};
  };

  Call(rpc::Channel& channel, const std::string& text, std::optional<milliseconds> timeout = {}) {
    if (timeout) controller.set_timeout(*timeout);
    start(channel, text);
  }
  Call(rpc::Channel& channel, const std::string& text, Extras extras) {
    controller.request_attachment() = std::move(extras.attachment);
    controller.request_metadata() = std::move(extras.metadata);
    start(channel, text);
  }
  void start(rpc::Channel& channel, const std::string& text) {
    Text request;
    request.set_text(text);
    example::Echoing::Stub(&channel).Echo(&controller, &request, &response, &done);
  }
  Error outcome() {
    done.signal.wait();
    return controller.error();
  }
  std::string reply() {
    const Error error = outcome();
    return error ? error.what() : response.text();
  }

  rpc::Controller controller;
  Text response;
  Raise done;
};

struct Rpc : OnMock {
  void serve(rpc::Executor executor = rpc::kInline, const rpc::ServerOptions& options = {}) {
    server.emplace(server_host.transport, address, std::vector<google::protobuf::Service*>{&service},
                   std::move(executor), options);
    address = server->address();
  }
  rpc::Channel connect(const rpc::ChannelOptions& options = {}) const {
    return {client_host.transport, address, options};
  }
  rpc::Executor by_hand() {
    return [this](std::function<void()> task) { tasks.put(std::move(task)); };
  }

  Puppet service;
  Mailbox<std::function<void()>> tasks;
  Host client_host{Waiting::event, {.send_queue_bytes = 100'000}};
  Host server_host{Waiting::event,
                   {.max_message_size = 4 << 20, .send_queue_bytes = 100'000, .stall_after = milliseconds(400)}};
  std::string address = kAnyPort;
  std::optional<rpc::Server> server;
};

// brpc's wire runs only on verbs and TCP.
inline std::vector<Wire> wires_under_test() {
  const bool has_brpc = backend_under_test() == Backend::verbs || backend_under_test() == Backend::tcp;
  return has_brpc ? std::vector{Wire::cqpoll, Wire::brpc} : std::vector{Wire::cqpoll};
}

#define ON_EACH_WIRE(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Wire, suite, testing::ValuesIn(wires_under_test()), \
                           [](const auto& wire) { return wire.param == Wire::brpc ? "brpc" : "cqpoll"; })

}  // namespace cqpoll::test
