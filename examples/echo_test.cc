// Checks that the README's echo server loses no reply when its send queue is full.
#include <cqpoll/mock_gtest.h>

#include <atomic>
#include <future>

#include "echo_handlers.h"
#include "tutorial/client.h"

namespace {

constexpr int kRequests = 200;

// Each request fills about one packet, so the credit window limits the number of requests in flight.
std::string request(int number) { return std::to_string(number) + std::string(8000, '.'); }

struct Echo : cqpoll::mock::MockTest {
  cqpoll::Handlers observed_handlers(cqpoll::Connection& accepted) {
    const cqpoll::Handlers echo = echo_handlers(accepted);
    const auto on_message = [this, echo](cqpoll::Connection& peer, cqpoll::Message message) {
      echo.on_message(peer, std::move(message));
      if (++requests_handled == 2) second_request_handled.set_value();
    };
    const auto on_writable = [this, echo](cqpoll::Connection& peer) {
      ++writable_calls;
      if (echo.on_writable) echo.on_writable(peer);
    };
    return {.on_message = on_message, .on_writable = on_writable};
  }

  std::atomic<int> requests_handled = 0;
  std::atomic<int> writable_calls = 0;
  std::promise<void> second_request_handled;
  cqpoll::Runtime runtime;
  cqpoll::Transport server_transport{runtime, {.rq_size = 8, .send_queue_bytes = 1}};
  cqpoll::Transport client_transport{runtime};
  cqpoll::Listener listener =
      server_transport.listen("127.0.0.1:0", [this](cqpoll::Connection& peer) { return observed_handlers(peer); });
};

TEST_F(Echo, PausesTheClientAndKeepsEveryReplyWhenTheSendQueueIsFull) {
  // The client grants no credit, so the first reply fills the send queue and send() refuses the second.
  tutorial::Client client(client_transport, listener.address(), tutorial::Client::Start::paused);
  for (int number = 0; number < kRequests; ++number) client.send(request(number));
  ASSERT_EQ(second_request_handled.get_future().wait_for(tutorial::Client::kTimeout), std::future_status::ready);

  // These poller turns would be enough for all requests to arrive, if the server had not paused the client.
  for (int turn = 0; turn < kRequests; ++turn) client.connection().poller().synchronize();
  EXPECT_LT(requests_handled, 20);

  client.connection().resume();
  for (int number = 0; number < kRequests; ++number) ASSERT_TRUE(client.receive() == request(number)) << number;
  EXPECT_GT(writable_calls, 0) << "send() never returned would_block";
}

}  // namespace
