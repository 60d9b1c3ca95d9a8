#pragma once

// A service and calls that know nothing of cqpoll.
#include <grpcpp/grpcpp.h>

#include <chrono>
#include <functional>
#include <string>

#include "mirror.grpc.pb.h"

namespace cqpoll::test {

using mirror::Mirror;
using mirror::Text;

inline Text text_of(std::string bytes) {
  Text text;
  text.set_text(std::move(bytes));
  return text;
}

class MirrorService final : public Mirror::Service {
 public:
  // Runs in Echo, before the reply. Set it before the first call.
  std::function<void(grpc::ServerContext&, const std::string&)> on_echo;

 private:
  grpc::Status Echo(grpc::ServerContext* context, const Text* request, Text* response) override {
    if (on_echo) on_echo(*context, request->text());
    *response = *request;
    return grpc::Status::OK;
  }
  grpc::Status Join(grpc::ServerContext* /*context*/, grpc::ServerReader<Text>* in, Text* response) override {
    for (Text part; in->Read(&part);) response->mutable_text()->append(part.text());
    return grpc::Status::OK;
  }
  // Sends the request back in parts of 1,000 bytes.
  grpc::Status Split(grpc::ServerContext* /*context*/, const Text* request, grpc::ServerWriter<Text>* out) override {
    for (std::size_t at = 0; at < request->text().size(); at += 1000) {
      out->Write(text_of(request->text().substr(at, 1000)));
    }
    return grpc::Status::OK;
  }
  grpc::Status EchoEach(grpc::ServerContext* /*context*/, grpc::ServerReaderWriter<Text, Text>* stream) override {
    for (Text part; stream->Read(&part) && stream->Write(part);) {
    }
    return grpc::Status::OK;
  }
};

// The tests stay on loopback whatever proxy the environment names, and do not wait long to reconnect.
inline grpc::ChannelArguments test_arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 100);
  arguments.SetMaxReceiveMessageSize(-1);
  return arguments;
}

// Its deadline only guards against a hang.
struct PatientContext : grpc::ClientContext {
  PatientContext() { set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30)); }
};

// A reply that differs from the request is DATA_LOSS.
inline grpc::Status echo(Mirror::Stub& stub, const std::string& text, grpc::ClientContext& context) {
  Text response;
  const grpc::Status status = stub.Echo(&context, text_of(text), &response);
  return status.ok() && response.text() != text ? grpc::Status(grpc::DATA_LOSS, "the reply differs") : status;
}

inline grpc::Status echo(Mirror::Stub& stub, const std::string& text = "hello") {
  PatientContext context;
  return echo(stub, text, context);
}

inline grpc::Status echo_when_ready(Mirror::Stub& stub, const std::string& text = "hello") {
  PatientContext context;
  context.set_wait_for_ready(true);
  return echo(stub, text, context);
}

}  // namespace cqpoll::test
