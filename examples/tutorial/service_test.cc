#include "service.h"

#include <cqpoll/mock_gtest.h>

#include <future>

#include "client.h"

namespace tutorial {
namespace {

// A latch with a count of one, whose wait() gives up after Client::kTimeout, so that a broken service cannot hang a
// test.
class Latch {
 public:
  void open() { promise_.set_value(); }
  void wait() const { EXPECT_EQ(opened_.wait_for(Client::kTimeout), std::future_status::ready); }

 private:
  std::promise<void> promise_;
  const std::shared_future<void> opened_ = promise_.get_future().share();
};

// The server and the client have separate runtimes, so that a test can stop the server's runtime alone.
struct ServiceTest : cqpoll::mock::MockTest {
  void start(Compute compute, const ServiceOptions& options = {}) {
    service = std::make_unique<Service>(server_transport, "127.0.0.1:0", std::move(compute), options);
  }

  // Waits until each poller has run the tasks posted so far, and has taken about `turns` more turns.
  void run_pollers(int turns) const {
    for (int turn = 0; turn < turns; ++turn) {
      client_runtime.group().pollers()[0].synchronize();
      server_runtime.group().pollers()[0].synchronize();
    }
  }

  Latch reached;  // a worker opens it, and the test waits
  Latch proceed;  // the test opens it, and a worker waits
  cqpoll::Runtime server_runtime;
  cqpoll::Runtime client_runtime;
  // One queued reply fills the server's send queue, and a client can have 8 packets in flight.
  cqpoll::Transport server_transport{server_runtime, {.rq_size = 8, .max_message_size = 8000, .send_queue_bytes = 1}};
  cqpoll::Transport client_transport{client_runtime};
  std::unique_ptr<Service> service;
};

TEST_F(ServiceTest, RepliesKeepTheOrderOfTheRequests) {
  // One worker is held in the first request until the other worker has finished the second request.
  start([this](const std::string& request) {
    if (request == "first") reached.wait();
    if (request == "third") reached.open();
    return request;
  });
  Client client(client_transport, service->address());
  for (const char* request : {"first", "second", "third"}) client.send(request);
  for (const char* request : {"first", "second", "third"}) EXPECT_EQ(client.receive(), request);
}

TEST_F(ServiceTest, SlowWorkersPauseTheClient) {
  const auto compute = [this](const std::string& request) {
    proceed.wait();
    return request;
  };
  start(compute, {.max_pending = 4});
  Client client(client_transport, service->address());
  const std::string request(8000, '.');  // about one packet
  for (int sent = 0; sent < 200; ++sent) client.send(request);

  run_pollers(200);  // enough for all requests to arrive, if the client were not paused
  EXPECT_LE(server_transport.stats().traffic.bytes_received, (4 + 8) * request.size());

  proceed.open();
  for (int received = 0; received < 200; ++received) ASSERT_TRUE(client.receive() == request);
}

TEST_F(ServiceTest, RepliesThatSendRefusesAreSentLater) {
  const auto compute = [this](const std::string& request) {
    if (request == "9") reached.open();
    return request;
  };
  start(compute, {.workers = 1});
  Client client(client_transport, service->address(), Client::Start::paused);
  for (int number = 0; number < 10; ++number) client.send(std::to_string(number));

  reached.wait();  // the only worker has posted replies 0 to 8 to the poller
  run_pollers(1);  // reply 0 has filled the send queue, and send() has refused reply 1

  client.connection().resume();
  for (int number = 0; number < 10; ++number) ASSERT_EQ(client.receive(), std::to_string(number));
}

TEST_F(ServiceTest, StopDeliversTheRepliesToAcceptedRequests) {
  start([this](const std::string& request) {
    if (request == "accepted") reached.open();
    proceed.wait();
    return request;
  });
  Client client(client_transport, service->address());
  client.send("accepted");
  reached.wait();

  service->begin_stop();
  run_pollers(1);
  client.send("too late");
  proceed.open();
  EXPECT_TRUE(service->stop(Client::kTimeout));
  server_runtime.stop();  // would abort a connection that is still closing

  EXPECT_EQ(client.receive(), "accepted");
  EXPECT_EQ(client.receive(), std::nullopt);  // a graceful close
}

TEST_F(ServiceTest, StopAbortsAClientThatDoesNotReadItsReplies) {
  start([this](const std::string& request) {
    reached.open();
    return request;
  });
  Client client(client_transport, service->address(), Client::Start::paused);
  client.send("never read");
  reached.wait();

  EXPECT_FALSE(service->stop(std::chrono::milliseconds(10)));
  EXPECT_THROW(client.receive(), cqpoll::Error);
}

TEST_F(ServiceTest, ReplyThatIsTooLargeEndsTheConnection) {
  start([](const std::string& /*request*/) { return std::string(8001, '.'); });
  Client client(client_transport, service->address());
  client.send("anything");
  EXPECT_THROW(client.receive(), cqpoll::Error);
}

}  // namespace
}  // namespace tutorial
