#pragma once

#include <cqpoll/grpc.h>
#include <cqpoll/mock_gtest.h>
#include <grpcpp/impl/grpc_library.h>

#include <memory>
#include <string>

#include "tests/grpc/mirror_service.h"
#include "tests/transport/peers.h"

namespace cqpoll::test {

inline testing::AssertionResult is_ok(const grpc::Status& status) {
  return testing::AssertionResult(status.ok()) << status.error_code() << ": " << status.error_message();
}

inline testing::AssertionResult fails(const grpc::Status& status, grpc::StatusCode code, std::string_view words = "") {
  return testing::AssertionResult(status.error_code() == code &&
                                  status.error_message().find(words) != std::string::npos)
         << status.error_code() << ": " << status.error_message();
}

inline std::string backend_name() {
  return path_has("shm") ? "shm" : path_has("tcp") ? "tcp" : path_has("urma") ? "urma" : "verbs";
}

// A private, strict fabric. gRPC lets go of an engine on its own threads, and the device objects must go with it.
class GrpcTest : public mock::MockTest {
 protected:
  explicit GrpcTest(const mock::FabricOptions& options = {}) : MockTest(options) {
    // Without this, gRPC would start and stop its threads in every test.
    static const auto* const kept = new grpc::internal::GrpcLibrary;
    static_cast<void>(kept);
  }
  ~GrpcTest() override {
    EXPECT_TRUE(comes_true([this] { return fabric.live() == mock::LiveObjects{}; })) << "device objects are left";
  }
};

// A runtime, a transport and an engine of its own, like a process.
struct GrpcHost : Host {
  explicit GrpcHost(const GrpcOptions& options = {}, const TransportOptions& for_transport = {})
      : Host(Waiting::adaptive, for_transport), engine(transport, options) {}
  explicit GrpcHost(const AsGiven& given) : Host(given), engine(transport) {}

  GrpcEngine engine;
};

struct ServerSettings {
  std::string address = kAnyPort;
  std::shared_ptr<grpc::ServerCredentials> credentials = grpc::InsecureServerCredentials();
  std::function<void(grpc::ServerBuilder&)> adjust{};
};

// With a null engine, it is a plain gRPC server.
struct TestServer {
  TestServer(const GrpcEngine* engine, grpc::Service& service, const ServerSettings& settings = {}) {
    grpc::ServerBuilder builder;
    if (engine != nullptr) builder.SetEventEngine(*engine);
    builder.AddListeningPort(settings.address, settings.credentials, &port).RegisterService(&service);
    builder.SetMaxReceiveMessageSize(-1);
    if (settings.adjust) settings.adjust(builder);
    server = builder.BuildAndStart();
  }

  std::string address() const { return "127.0.0.1:" + std::to_string(port); }
  // Cancels the calls that are left.
  void shut_down_now() const { server->Shutdown(std::chrono::system_clock::now()); }

  int port = 0;
  std::unique_ptr<grpc::Server> server;
};

// With a null engine, it is a plain gRPC channel.
inline std::shared_ptr<grpc::Channel> channel_to(
    const GrpcEngine* engine, const std::string& target, const grpc::ChannelArguments& arguments = test_arguments(),
    const std::shared_ptr<grpc::ChannelCredentials>& credentials = grpc::InsecureChannelCredentials()) {
  return grpc::CreateCustomChannel(target, credentials,
                                   engine != nullptr ? engine->channel_arguments(arguments) : arguments);
}

// The back ends of an engine's connections, with a space after each.
inline std::string backends_of(const GrpcEngine& engine) {
  std::string names;
  for (const GrpcConnection& connection : engine.connections()) names += connection.info.backend + " ";
  return names;
}

// A server and a client that have both moved.
struct MovedPair {
  explicit MovedPair(const TransportOptions& options = {}) : server_host({}, options), client_host({}, options) {}

  GrpcHost server_host;
  GrpcHost client_host;
  MirrorService service;
  TestServer server{&server_host.engine, service};
  std::shared_ptr<grpc::Channel> channel = channel_to(&client_host.engine, server.address());
  Mirror::Stub stub{channel};
};

// A bidirectional call that has had one reply, and waits for more.
struct OpenCall {
  explicit OpenCall(Mirror::Stub& stub) : stream(stub.EchoEach(&context)) { EXPECT_TRUE(echoes("first")); }

  bool echoes(const std::string& text) const {
    Text reply;
    return stream->Write(text_of(text)) && stream->Read(&reply) && reply.text() == text;
  }
  grpc::Status await_end() const {
    for (Text reply; stream->Read(&reply);) {
    }
    return stream->Finish();
  }

  PatientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<Text, Text>> stream;
};

}  // namespace cqpoll::test
