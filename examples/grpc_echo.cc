// A gRPC server and its client. Run it with: cqpoll mock -- example_grpc_echo
#include <cqpoll/flags.h>
#include <cqpoll/grpc.h>
#include <gflags/gflags.h>
#include <grpcpp/grpcpp.h>

#include <iostream>

#include "mirror.grpc.pb.h"

class MirrorService final : public mirror::Mirror::Service {
  grpc::Status Echo(grpc::ServerContext* /*context*/, const mirror::Text* request, mirror::Text* response) override {
    *response = *request;
    return grpc::Status::OK;
  }
};

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::GrpcEngine engine(cqpoll::Transport(runtime, cqpoll::transport_options_from_flags()));

  MirrorService service;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.SetEventEngine(engine);  // the server's one new line
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port).RegisterService(&service);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) throw std::runtime_error("the server cannot start");

  const std::string target = "127.0.0.1:" + std::to_string(port);
  const auto channel = grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(),
                                                 engine.channel_arguments());  // the client's one changed line
  grpc::ClientContext context;
  mirror::Text request;
  mirror::Text response;
  request.set_text("hello");
  const grpc::Status status = mirror::Mirror::NewStub(channel)->Echo(&context, request, &response);
  if (!status.ok()) throw std::runtime_error(status.error_message());

  for (const cqpoll::GrpcConnection& connection : engine.connections()) {
    if (connection.peer == context.peer()) std::cout << response.text() << " over " << connection.info.backend << '\n';
  }
  return response.text() == "hello" ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
