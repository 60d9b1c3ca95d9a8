#pragma once

// Nothing here is cqpoll's: it is the service as one would write it for any transport.
#include <Mirror.h>
#include <thrift/protocol/TBinaryProtocol.h>
#include <thrift/server/TThreadedServer.h>

namespace example {

struct MirrorHandler final : MirrorIf {
  void reflect(std::string& reflection, const std::string& text) override { reflection = text; }
};

inline apache::thrift::server::TThreadedServer make_server(
    const std::shared_ptr<apache::thrift::transport::TServerTransport>& listener,
    const std::shared_ptr<apache::thrift::transport::TTransportFactory>& wrapping =
        std::make_shared<apache::thrift::transport::TTransportFactory>()) {
  return {std::make_shared<MirrorProcessor>(std::make_shared<MirrorHandler>()), listener, wrapping,
          std::make_shared<apache::thrift::protocol::TBinaryProtocolFactory>()};
}

inline MirrorClient make_client(const std::shared_ptr<apache::thrift::transport::TTransport>& transport) {
  return {std::make_shared<apache::thrift::protocol::TBinaryProtocol>(transport)};
}

}  // namespace example
