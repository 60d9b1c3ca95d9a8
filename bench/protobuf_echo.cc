// A protobuf call with a deadline and an inline handler, each made by the `done` of the one before.
#include <future>

#include "bench/two_sides.h"
#include "cqpoll/protobuf.h"
#include "examples/echo_service.h"

namespace cqpoll::bench {
namespace {

template <Backend backend>
void serve(Side& side) {
  const Runtime runtime({{side.poller()}});
  example::EchoService service;
  const rpc::Server server(Transport(runtime, {.backend = backend}), "127.0.0.1:0", {&service}, rpc::kInline);
  side.announce(server.address());
  ::pause();
}

class Chain final : public google::protobuf::Closure {
 public:
  Chain(Side& side, rpc::Channel& channel) : side_(side), stub_(&channel) {
    request_.set_text(std::string(kSize, 'x'));
  }

  void Run() override {
    if (controller_.Failed() || !side_.goes_on()) return outcome.set_value(controller_.error());
    controller_.Reset();
    stub_.Echo(&controller_, &request_, &response_, this);
  }

  std::promise<Error> outcome;

 private:
  Side& side_;
  example::Echoing::Stub stub_;
  rpc::Controller controller_;
  example::Text request_;
  example::Text response_;
};

template <Backend backend>
void call(Side& side) {
  const Runtime runtime({{side.poller()}});
  auto channel = std::make_unique<rpc::Channel>(Transport(runtime, {.backend = backend}), side.address(),
                                                rpc::ChannelOptions{.timeout = std::chrono::seconds(10)});
  Chain chain(side, *channel);
  chain.Run();
  const Error error = chain.outcome.get_future().get();
  channel.reset();
  if (error) throw Error(error);
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  using cqpoll::Backend;
  return run(argc, argv,
             {{"verbs", {serve<Backend::verbs>, call<Backend::verbs>}},
              {"shm", {serve<Backend::shm>, call<Backend::shm>}},
              {"tcp", {serve<Backend::tcp>, call<Backend::tcp>}}});
}
