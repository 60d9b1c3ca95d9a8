// GPU memory. A memfd that this process never maps stands for a dma-buf.
#include <sys/mman.h>

#include "runtime/system.h"
#include "tests/support/on_mock.h"
#include "tests/transport/batches.h"

namespace cqpoll::test {
namespace {

struct DmaBuf {
  static constexpr std::size_t kSize = 100'000;
  static constexpr std::size_t kOffset = 5000;

  explicit DmaBuf(std::uint32_t seed) {
    EXPECT_EQ(::pwrite(fd.get(), random_text(kSize, seed).data(), kSize, kOffset), kSize);
  }
  GpuBuffer buffer() const { return {.size = kSize, .dma_buf = fd.get(), .offset = kOffset}; }
  std::string text() const {
    std::string bytes(kSize, ' ');
    EXPECT_EQ(::pread(fd.get(), bytes.data(), kSize, kOffset), kSize);
    return bytes;
  }

  const detail::UniqueFd fd{::memfd_create("gpu", MFD_CLOEXEC)};
};

struct GpuMemory : OnMock {
  Error write_halves_swapped(const Connection& connection, const Exposure& exposure, const Memory& memory) {
    Batch batch;
    batch.pieces.add({0, DmaBuf::kSize / 2, DmaBuf::kSize / 2});
    batch.pieces.add({DmaBuf::kSize / 2, 0, DmaBuf::kSize / 2});
    EXPECT_FALSE(connection.write_batch(exposure.key(), memory, std::move(batch),
                                        [this](const Error& error) { outcomes.put(error); }));
    return outcomes.take();
  }

  const DmaBuf source{1};
  const DmaBuf target{2};
  Mailbox<Error> outcomes;
};

TEST_F(GpuMemory, BatchMovesItBetweenDmaBufsAndPointers) {
  const Peers peers(Waiting::event);
  std::string behind_pointer = random_text(DmaBuf::kSize, 3);
  const Memory memory = peers.client_host.transport.register_gpu_memory(source.buffer());
  const Transport& server = peers.server_host.transport;
  EXPECT_FALSE(write_halves_swapped(peers.client, server.expose_gpu_memory(target.buffer(), Access::write), memory));
  EXPECT_FALSE(write_halves_swapped(
      peers.client, server.expose_gpu_memory({.size = DmaBuf::kSize, .pointer = behind_pointer.data()}, Access::write),
      memory));
  const std::string swapped = source.text().substr(DmaBuf::kSize / 2) + source.text().substr(0, DmaBuf::kSize / 2);
  EXPECT_TRUE(target.text() == swapped && behind_pointer == swapped);
  EXPECT_EQ(fabric.calls("ibv_reg_dmabuf_mr"), 2);
}

TEST_F(GpuMemory, PathsThatWouldCopyItRefuse) {
  const Host with_device(AsGiven{});
  const Host without(AsGiven{{.backend = Backend::tcp}});
  const Transport& transport = with_device.transport;
  EXPECT_TRUE(says(error_of([&] { return without.transport.register_gpu_memory(source.buffer()); }), Errc::needs_device,
                   "verbs"));
  const Memory on_gpu = transport.register_gpu_memory(source.buffer());
  EXPECT_TRUE(says(error_of([&] { on_gpu.message({}); }), Errc::needs_device, "write_batch"));

  std::vector<std::byte> plain(DmaBuf::kSize);
  const Listener its_listener = without.echo();
  const Connection to_tcp = transport.connect(its_listener.address(), {});
  const Exposure ordinary = without.transport.expose(plain, Access::write);
  EXPECT_TRUE(says(write_halves_swapped(to_tcp, ordinary, on_gpu), Errc::needs_device, "GPU"));
  EXPECT_EQ(to_tcp.write(ordinary.key(), 0, on_gpu, {}, [](const Error&) {}), Errc::needs_device);

  const Listener listener = with_device.echo();
  const Connection from_tcp = without.transport.connect(listener.address(), {});
  const Exposure exposure = transport.expose_gpu_memory(target.buffer(), Access::write);
  const Memory memory = without.transport.register_memory(plain);
  EXPECT_TRUE(says(write_halves_swapped(from_tcp, exposure, memory), Errc::needs_device, "GPU"));
  const std::string as_the_first_release_reads_it = exposure.key().replace(24, 1, "\x02");
  ASSERT_FALSE(from_tcp.write(as_the_first_release_reads_it, 0, memory, plain,
                              [this](const Error& error) { outcomes.put(error); }));
  EXPECT_EQ(outcomes.take().code(), Errc::access_denied);
  EXPECT_TRUE(target.text() == random_text(DmaBuf::kSize, 2));
}

TEST_F(GpuMemory, BadBufferIsRefusedWithTheRemedy) {
  const Host host(Waiting::event);
  const auto refusal_of = [&](const GpuBuffer& buffer) {
    return error_of([&] { return host.transport.register_gpu_memory(buffer); });
  };
  EXPECT_TRUE(says(refusal_of({.size = 1}), Errc::invalid_option, "either a pointer or a dma_buf"));
  EXPECT_TRUE(
      says(refusal_of({.size = 1 << 20, .dma_buf = source.fd.get()}), Errc::device_failure, "inside the dma-buf"));
  EXPECT_TRUE(
      says(refusal_of({.size = 1, .pointer = reinterpret_cast<void*>(4096)}), Errc::device_failure, "nvidia-peermem"));
}

}  // namespace
}  // namespace cqpoll::test
