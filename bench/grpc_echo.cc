// The peer of protobuf_echo: gRPC's blocking API, with its defaults, on TCP loopback.
#include <grpc_echo.grpc.pb.h>
#include <grpcpp/grpcpp.h>

#include "bench/two_sides.h"

namespace cqpoll::bench {
namespace {

class Service final : public peer::Echoing::Service {
  grpc::Status Echo(grpc::ServerContext* /*context*/, const peer::Text* request, peer::Text* response) override {
    response->set_text(request->text());
    return grpc::Status::OK;
  }
};

void serve(Side& side) {
  Service service;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&service)
                          .BuildAndStart();
  if (!server) throw std::runtime_error("gRPC cannot listen");
  side.announce(port);
  server->Wait();
}

void call(Side& side) {
  grpc::ChannelArguments direct;
  direct.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  const auto stub =
      peer::Echoing::NewStub(grpc::CreateCustomChannel(side.address(), grpc::InsecureChannelCredentials(), direct));
  peer::Text request;
  peer::Text response;
  request.set_text(std::string(kSize, 'x'));
  while (side.goes_on()) {
    grpc::ClientContext context;
    if (const grpc::Status status = stub->Echo(&context, request, &response); !status.ok())
      throw std::runtime_error(status.error_message());
  }
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  return run(argc, argv, {{"tcp", {serve, call}}});
}
