// Moves values of 16 MiB from registered memory, two at a time, and counts the bytes that cqpoll copies on both sides.
//
//   attachments [--urma_*] VARIANT SECONDS
//
//   plain             messages on the bare transport, each confirmed by an empty message
//   put, get          attachments of requests, or of replies
//   put_on_brpc_wire  the same as put, with baidu_std and brpc's credits
//   put_borrowed      the same as put from unregistered memory, which has to be copied; it shows that the count works
//   small_beside_put  times calls of 64 bytes on the channel of the puts
#include <cqpoll/flags.h>
#include <gflags/gflags.h>
#include <sys/mman.h>

#include <deque>
#include <future>

#include "bench/two_sides.h"
#include "cqpoll/protobuf.h"
#include "examples/echo_service.h"

namespace {

struct alignas(128) CopiedBytes {
  std::atomic<std::uint64_t> count;
};

// The client's and the server's, in memory that the two share.
std::span<CopiedBytes> copied_by_side;
CopiedBytes* copied_here = nullptr;

// Relaxed, and not atomic as a whole: only the poller copies much, and a locked instruction would slow small calls.
void count_copy(std::size_t size) {
  if (copied_here != nullptr) copied_here->count.store(copied_here->count.load() + size, std::memory_order_relaxed);
}

}  // namespace

// The linker sends this program's calls here, which include those of cqpoll's static libraries. The mock is a shared
// library, so its copies, which stand for a NIC's DMA, are not counted.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker chooses the names
extern "C" {
void* __real_memcpy(void* to, const void* from, std::size_t size);
void* __real_memmove(void* to, const void* from, std::size_t size);
[[gnu::used]] void* __wrap_memcpy(void* to, const void* from, std::size_t size) {
  count_copy(size);
  return __real_memcpy(to, from, size);
}
[[gnu::used]] void* __wrap_memmove(void* to, const void* from, std::size_t size) {
  count_copy(size);
  return __real_memmove(to, from, size);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace cqpoll::bench {
namespace {

constexpr std::size_t kValueBytes = 16 << 20;
constexpr int kInFlight = 2;

struct Host {
  Host(const Side& side, CopiedBytes& copied) : runtime({{side.poller()}}) { copied_here = &copied; }

  Message value() const { return memory.message(bytes); }

  std::vector<std::byte> bytes = std::vector(kValueBytes, std::byte{1});
  const Runtime runtime;
  const Transport transport{runtime, transport_options_from_flags()};
  const Memory memory = transport.register_memory(std::span(bytes));
};

// Counts the values that have arrived, once the pools have grown to hold them.
class Meter {
 public:
  explicit Meter(Side& side) : side_(side) {}

  bool is_warm() const { return values_ >= kWarmUp; }
  void count_value() {
    if (is_warm()) side_.count_bytes(kValueBytes);
    if (++values_ == kWarmUp) copied_before_ = copied();
  }
  // Returns false once the time is up.
  bool goes_on() {
    if (has_ended_ || !is_warm() || side_.goes_on()) return !has_ended_;
    const auto moved = static_cast<double>(std::max<std::size_t>(values_ - kWarmUp, 1) * kValueBytes);
    side_.add_figure("copies_of_each_byte", static_cast<double>(copied() - copied_before_) / moved);
    end({});
    return false;
  }
  void end(const Error& error) {
    if (!std::exchange(has_ended_, true)) outcome_.set_value(error);
  }
  Error await() { return outcome_.get_future().get(); }

 private:
  static constexpr std::size_t kWarmUp = 20;

  static std::uint64_t copied() { return copied_by_side[0].count.load() + copied_by_side[1].count.load(); }

  Side& side_;
  std::size_t values_ = 0;
  std::uint64_t copied_before_ = 0;
  bool has_ended_ = false;
  std::promise<Error> outcome_;
};

void serve_plain(Side& side) {
  const Host host(side, copied_by_side[1]);
  const Listener listener =
      host.transport.listen("127.0.0.1:0", [](Connection& client, const Message&) { client.send(Message()); });
  side.announce(listener.address());
  ::pause();
}

void call_plain(Side& side) {
  const Host host(side, copied_by_side[0]);
  Meter meter(side);
  const auto on_open = [&](Connection& server) {
    for (int sent = 0; sent < kInFlight; ++sent) server.send_beyond_limit(host.value());
  };
  const auto on_message = [&](Connection& server, const Message&) {
    meter.count_value();
    if (meter.goes_on()) server.send_beyond_limit(host.value());
  };
  const auto on_close = [&](Connection&, const Error& error) { meter.end(error); };
  const Connection connection =
      host.transport.connect(side.address(), {.on_open = on_open, .on_message = on_message, .on_close = on_close});
  if (const Error error = meter.await()) throw Error(error);
}

// Drops a request's attachment, and attaches a value to the reply if the text is "get".
class ValueService final : public example::Echoing {
 public:
  explicit ValueService(const Host& host) : host_(host) {}

  void Echo(google::protobuf::RpcController* controller, const example::Text* request, example::Text* response,
            google::protobuf::Closure* done) override {
    if (request->text() == "get") static_cast<rpc::Controller*>(controller)->response_attachment() = host_.value();
    response->set_text(request->text());
    done->Run();
  }

 private:
  const Host& host_;
};

void serve_calls(Side& side) {
  const Host host(side, copied_by_side[1]);
  ValueService service(host);
  const rpc::Server server(host.transport, "127.0.0.1:0", {&service}, rpc::kInline);
  side.announce(server.address());
  ::pause();
}

enum class Work { put, put_borrowed, get, small };

// Makes one call after the other. Only a chain that `is_timed` decides when the run ends.
class Chain final : public google::protobuf::Closure {
 public:
  Chain(const Host& host, rpc::Channel& channel, Meter& meter, Work work, bool is_timed)
      : host_(host), stub_(&channel), meter_(meter), work_(work), is_timed_(is_timed) {
    request_.set_text(work == Work::get ? "get" : std::string(kSize, 'x'));
  }

  void call() {
    controller_.Reset();
    if (work_ == Work::put) controller_.request_attachment() = host_.value();
    if (work_ == Work::put_borrowed) controller_.request_attachment() = Message::borrow(host_.bytes);
    stub_.Echo(&controller_, &request_, &response_, this);
  }

  void Run() override {
    if (controller_.Failed()) return meter_.end(controller_.error());
    if (work_ == Work::get && controller_.response_attachment().size() != kValueBytes) {
      return meter_.end({Errc::protocol_error, "a reply has lost its attachment"});
    }
    if (work_ != Work::small) meter_.count_value();
    if (!is_timed_ || meter_.goes_on()) call();
  }

 private:
  const Host& host_;
  example::Echoing::Stub stub_;
  Meter& meter_;
  const Work work_;
  const bool is_timed_;
  rpc::Controller controller_;
  example::Text request_;
  example::Text response_;
};

// The chains start on the poller, which is then the only thread that uses the meter.
template <Work work, Wire wire = Wire::cqpoll>
void call(Side& side) {
  const Host host(side, copied_by_side[0]);
  Meter meter(side);
  std::deque<Chain> chains;
  rpc::Channel channel(host.transport, side.address(), {.connect = {.wire = wire}});
  const bool has_small_calls = work == Work::small;
  while (chains.size() < kInFlight)
    chains.emplace_back(host, channel, meter, has_small_calls ? Work::put : work, !has_small_calls);
  if (has_small_calls) chains.emplace_back(host, channel, meter, Work::small, true);
  const PollerHandle poller = host.runtime.group().pollers()[0];
  poller.post([&] { std::ranges::for_each(chains, &Chain::call); });
  const Error error = meter.await();
  poller.request_stop();
  poller.synchronize();
  if (error) throw Error(error);
}

}  // namespace
}  // namespace cqpoll::bench

int main(int argc, char** argv) {
  using namespace cqpoll::bench;
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  void* shared = ::mmap(nullptr, 2 * sizeof(CopiedBytes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return 1;
  copied_by_side = {static_cast<CopiedBytes*>(shared), 2};
  return run(argc, argv,
             {{"plain", {serve_plain, call_plain}},
              {"put", {serve_calls, call<Work::put>}},
              {"get", {serve_calls, call<Work::get>}},
              {"put_on_brpc_wire", {serve_calls, call<Work::put, cqpoll::Wire::brpc>}},
              {"put_borrowed", {serve_calls, call<Work::put_borrowed>}},
              {"small_beside_put", {serve_calls, call<Work::small>}}});
}
