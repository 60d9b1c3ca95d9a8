// Buffers that the provider allocates, and ibv_reg_mr_ex(). The installed headers may be older than these calls, so
// this file declares them itself, under other names.
#include <unistd.h>

#include <cstdlib>

#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {

struct Buffer {  // Programs see only a pointer to this structure, as ibv_buf.
  ibv_pd* pd;
  void* address;
  std::size_t size;
};

struct RegionAttributes {  // This has the layout of ibv_mr_init_attr. A member may be read only if `mask` names it.
  enum Mask : std::uint64_t { has_iova = 1, has_address = 2, has_buffer = 32 };

  std::size_t length;
  int access;
  std::uint64_t mask;
  std::uint64_t iova;
  void* address;
  int dmabuf;
  std::uint64_t dmabuf_offset;
  void* dma_handle;
  Buffer* buffer;
};

void* allocate_buffer(ibv_pd* pd, std::size_t size, Buffer** buffer) asm("ibv_alloc_buf");
void free_buffer(Buffer* buffer) asm("ibv_free_buf");
ibv_mr* register_region(ibv_pd* pd, const RegionAttributes* wanted) asm("ibv_reg_mr_ex");
ibv_mr* register_buffer(ibv_pd* pd, Buffer* buffer, void* address, std::size_t length,
                        int access) asm("ibv_reg_buf_mr");

namespace {

std::nullptr_t fail_with(int error) {
  errno = error;
  return nullptr;
}

bool holds(const Buffer& buffer, const void* address, std::size_t length) {
  const std::uintptr_t offset =
      reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(buffer.address);
  return offset <= buffer.size && length <= buffer.size - offset;
}

}  // namespace

void* allocate_buffer(ibv_pd* pd, std::size_t size, Buffer** buffer) {
  std::unique_ptr<Buffer> made(new (std::nothrow) Buffer{pd, nullptr, size});
  if (!made) return fail_with(ENOMEM);
  if (const int error = ::posix_memalign(&made->address, static_cast<std::size_t>(::getpagesize()), size); error != 0) {
    return fail_with(error);
  }
  *buffer = made.release();
  return (*buffer)->address;
}

void free_buffer(Buffer* buffer) {
  std::free(buffer->address);
  delete buffer;
}

ibv_mr* register_region(ibv_pd* pd, const RegionAttributes* wanted) {
  using Mask = RegionAttributes::Mask;
  const auto has = [wanted](std::uint64_t bits) { return (wanted->mask & bits) != 0; };
  if (has(~(Mask::has_iova | Mask::has_address | Mask::has_buffer))) return fail_with(EOPNOTSUPP);
  if (!has(Mask::has_address)) return fail_with(EINVAL);
  if (has(Mask::has_buffer) && (wanted->buffer->pd != pd || !holds(*wanted->buffer, wanted->address, wanted->length))) {
    return fail_with(EINVAL);
  }
  const std::uint64_t iova = has(Mask::has_iova) ? wanted->iova : reinterpret_cast<std::uintptr_t>(wanted->address);
  return ibv_reg_mr_iova(pd, wanted->address, wanted->length, iova, wanted->access);
}

ibv_mr* register_buffer(ibv_pd* pd, Buffer* buffer, void* address, std::size_t length, int access) {
  const RegionAttributes wanted{.length = length,
                                .access = access,
                                .mask = RegionAttributes::has_address | RegionAttributes::has_buffer,
                                .address = address,
                                .buffer = buffer};
  return register_region(pd, &wanted);
}

}  // namespace cqpoll::mock::verbs
