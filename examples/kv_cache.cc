// A prefill node moves a request's KV cache to the pages that a decode node has chosen. Run it with:
//   cqpoll mock --machine=examples/rails.ini --fault=blackhole:rail0,nth=500 -- example_kv_cache --urma_device=all
#include <cqpoll/flags.h>
#include <gflags/gflags.h>

#include <algorithm>
#include <future>
#include <iostream>
#include <numeric>
#include <random>

namespace {

constexpr std::size_t kLayers = 8;
constexpr std::size_t kPagesInLayer = 400;
constexpr std::size_t kPagesOfRequest = 250;
constexpr std::size_t kPageBytes = 32 * 1024;
constexpr std::size_t kLayerBytes = kPagesInLayer * kPageBytes;

// One node's cache, and the pages in it that the request has in every layer.
struct Cache {
  explicit Cache(unsigned seed) : bytes(kLayers * kLayerBytes), pages(kPagesInLayer) {
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::shuffle(pages, std::minstd_rand(seed));
    pages.resize(kPagesOfRequest);
  }
  std::span<std::byte> page(std::size_t number) {
    return {&bytes[number / kPagesOfRequest * kLayerBytes + pages[number % kPagesOfRequest] * kPageBytes], kPageBytes};
  }

  std::vector<std::byte> bytes;
  std::vector<std::uint32_t> pages;
};

}  // namespace

int main(int argc, char** argv) try {
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  Cache prefill(1);
  Cache decode(2);
  std::vector<std::size_t> numbers(kLayers * kPagesOfRequest);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (const std::size_t number : numbers) std::ranges::fill(prefill.page(number), std::byte(1 + number % 255));
  std::promise<std::string> landed;
  std::promise<cqpoll::Error> outcome;
  const cqpoll::Runtime runtime(cqpoll::options_from_flags());
  const cqpoll::Transport transport(runtime, cqpoll::transport_options_from_flags());

  const cqpoll::Exposure exposure = transport.expose(decode.bytes, cqpoll::Access::read_write);
  const auto on_notice = [&](cqpoll::Connection&, const cqpoll::Message& notice) {
    landed.set_value(notice.to_string());
  };
  const auto decode_node = transport.listen("127.0.0.1:0", on_notice, {.data = exposure.key()});

  const cqpoll::Memory memory = transport.register_memory(prefill.bytes);
  const cqpoll::Connection peer = transport.connect(decode_node.address(), {});
  cqpoll::Batch batch{.notice = cqpoll::Message("request 7"), .timeout = std::chrono::seconds(30)};
  for (std::size_t layer = 0; layer < kLayers; ++layer) {
    const std::size_t start = layer * kLayerBytes;
    batch.pieces.add_pages({prefill.pages, kPageBytes, start}, {decode.pages, kPageBytes, start}, kPageBytes);
  }
  const auto done = [&](const cqpoll::Error& error) { outcome.set_value(error); };
  if (const auto refusal = peer.write_batch(peer.info().peer_data, memory, std::move(batch), done))
    throw std::system_error(refusal);

  if (const cqpoll::Error error = outcome.get_future().get()) throw cqpoll::Error(error);
  std::cout << landed.get_future().get() << " has landed, over " << peer.info().backend << '\n';
  for (const cqpoll::RailStats& rail : peer.stats().rails) {
    std::cout << rail.device << ": " << (rail.bytes >> 20) << " MiB, " << (rail.is_up ? "up" : "down") << '\n';
  }
  const auto is_right = [&](std::size_t number) {
    return std::ranges::equal(prefill.page(number), decode.page(number));
  };
  return std::ranges::all_of(numbers, is_right) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
