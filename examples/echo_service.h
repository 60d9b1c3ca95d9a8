#pragma once

// Nothing here is cqpoll's: it is the service as one would write it for any framework.
#include <echo.pb.h>

namespace example {

class EchoService final : public Echoing {
  void Echo(google::protobuf::RpcController* /*controller*/, const Text* request, Text* response,
            google::protobuf::Closure* done) override {
    response->set_text(request->text());
    done->Run();
  }
};

}  // namespace example
