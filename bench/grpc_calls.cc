// The same gRPC client and server on several paths:  grpc_calls --path=PATH [--urma_*] VARIANT SECONDS
#include <gflags/gflags.h>
#include <grpcpp/grpcpp.h>
#include <malloc.h>

#include <future>
#include <optional>

#include "bench/two_sides.h"
#include "cqpoll/flags.h"
#include "cqpoll/grpc.h"
#include "mirror.grpc.pb.h"

DEFINE_string(path, "cqpoll", "cqpoll; tcp or unix, for gRPC alone; or shared_port, for a plain client of our server");
DEFINE_bool(pin_sides, true, "Confine each side to a CPU of its own");
DEFINE_bool(read_on_pollers, true, "As in GrpcOptions");

namespace cqpoll::bench {
namespace {

using mirror::Mirror;
using mirror::Text;

constexpr std::size_t kStreamedSize = 1 << 20;
constexpr std::size_t kCallsInFlight = 64;
// In this time the pools start their threads, and HTTP/2 widens its windows.
constexpr std::chrono::milliseconds kWarmUp{500};

Text text_of(std::size_t size) {
  Text text;
  text.set_text(std::string(size, 'x'));
  return text;
}

void require_ok(const grpc::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.error_message());
}

std::string unix_address(int number) { return "unix-abstract:cqpoll-grpc-calls-" + std::to_string(number); }

struct OnCqpoll {
  const Runtime runtime{options_from_flags()};
  const GrpcEngine engine{Transport(runtime, transport_options_from_flags()),
                          {.allow_plain = FLAGS_path == "shared_port", .read_on_pollers = FLAGS_read_on_pollers}};
};

class SyncService final : public Mirror::Service {
  grpc::Status Echo(grpc::ServerContext* /*context*/, const Text* request, Text* response) override {
    *response = *request;
    return grpc::Status::OK;
  }
  grpc::Status Split(grpc::ServerContext* /*context*/, const Text* /*request*/,
                     grpc::ServerWriter<Text>* out) override {
    for (const Text text = text_of(kStreamedSize); out->Write(text);) {
    }
    return grpc::Status::OK;
  }
};

class CallbackService final : public Mirror::CallbackService {
  grpc::ServerUnaryReactor* Echo(grpc::CallbackServerContext* context, const Text* request, Text* response) override {
    *response = *request;
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

template <class Service>
void serve(Side& side) {
  std::optional<OnCqpoll> ours;
  Service service;
  grpc::ServerBuilder builder;
  if (FLAGS_path == "cqpoll" || FLAGS_path == "shared_port") builder.SetEventEngine(ours.emplace().engine);
  int port = 0;
  const int number = ::getpid() % 65'535 + 1;
  const bool is_unix = FLAGS_path == "unix";
  builder.AddListeningPort(is_unix ? unix_address(number) : "127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  const std::unique_ptr<grpc::Server> server = builder.RegisterService(&service).BuildAndStart();
  if (!server) return;
  side.announce(is_unix ? number : port);
  server->Wait();
}

class Client {
 public:
  explicit Client(Side& side) : side_(side) {
    const std::string target = FLAGS_path == "unix" ? unix_address(side.port()) : side.address();
    const auto arguments =
        FLAGS_path == "cqpoll" ? ours_.emplace().engine.channel_arguments() : grpc::ChannelArguments();
    stub = Mirror::NewStub(grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments));
    warm_at_ = Side::Clock::now() + kWarmUp;
  }
  ~Client() { stub.reset(); }

  // Call this after each response.
  bool goes_on(std::size_t bytes) {
    if (is_warm_) {
      side_.count_bytes(bytes);
    } else if (is_warm_ = Side::Clock::now() >= warm_at_; !is_warm_) {
      return true;
    }
    return side_.goes_on();
  }

  std::unique_ptr<Mirror::Stub> stub;
  const Text request = text_of(kSize);

 private:
  Side& side_;
  std::optional<OnCqpoll> ours_;
  Side::Clock::time_point warm_at_;
  bool is_warm_ = false;
};

void call_and_wait(Side& side) {
  Client client(side);
  Text response;
  do {
    grpc::ClientContext context;
    require_ok(client.stub->Echo(&context, client.request, &response));
  } while (client.goes_on(response.text().size()));
}

// Each call is made by the callback of the one before.
void call_from_callbacks(Side& side) {
  Client client(side);
  Text response;
  std::promise<grpc::Status> outcome;
  const std::function<void()> call = [&] {
    const auto context = std::make_shared<grpc::ClientContext>();
    client.stub->async()->Echo(context.get(), &client.request, &response, [&, context](const grpc::Status& status) {
      status.ok() && client.goes_on(response.text().size()) ? call() : outcome.set_value(status);
    });
  };
  call();
  require_ok(outcome.get_future().get());
}

void call_many_at_once(Side& side) {
  struct Call {
    std::optional<grpc::ClientContext> context;
    Text response;
    grpc::Status status;
  };
  Client client(side);
  grpc::CompletionQueue queue;
  std::vector<Call> calls(kCallsInFlight);
  const auto start = [&](Call& call) {
    client.stub->AsyncEcho(&call.context.emplace(), client.request, &queue)
        ->Finish(&call.response, &call.status, &call);
  };
  for (Call& call : calls) start(call);
  bool goes_on = true;
  for (std::size_t in_flight = calls.size(); in_flight != 0;) {
    void* tag = nullptr;
    bool is_ok = false;
    queue.Next(&tag, &is_ok);
    Call& call = *static_cast<Call*>(tag);
    require_ok(call.status);
    goes_on = goes_on && client.goes_on(call.response.text().size());
    goes_on ? start(call) : static_cast<void>(--in_flight);
  }
}

// The client receives, so only the bytes that have arrived count.
void read_stream(Side& side) {
  Client client(side);
  grpc::ClientContext context;
  const auto reader = client.stub->Split(&context, client.request);
  Text text;
  do {
    if (!reader->Read(&text)) throw std::runtime_error("the stream has ended: " + reader->Finish().error_message());
  } while (client.goes_on(text.text().size()));
  context.TryCancel();
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  gflags::RegisterFlagValidator(&FLAGS_path, [](const char* /*flag*/, const std::string& path) {
    return path == "cqpoll" || path == "tcp" || path == "unix" || path == "shared_port";
  });
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  // Otherwise malloc returns the memory of large messages to the kernel, and the stream on TCP mostly measures page
  // faults.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
  ::mallopt(M_TOP_PAD, 64 << 20);
  return run(argc, argv,
             {{"sync", {serve<SyncService>, call_and_wait}},
              {"callback", {serve<CallbackService>, call_from_callbacks}},
              {"many", {serve<CallbackService>, call_many_at_once}},
              {"stream", {serve<SyncService>, read_stream}}},
             FLAGS_pin_sides);
}
