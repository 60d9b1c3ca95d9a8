// Protection domains and memory regions.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/verbs/fork_safety.h"
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

namespace {

Region with_key(Region region, Region::Key key) {
  region.key = key;
  return region;
}

// A window is bound through the lkey, and so is not affected by a second record.
void add_keys(Opened& opened, Mr& mr) {
  RegionTable& regions = opened.node().regions();
  if (opened.engine->spec().has_distinct_keys) mr.region.key = Region::Key::local;
  mr.lkey = mr.rkey = mr.handle = regions.add(mr.region);
  if (mr.region.key == Region::Key::both) return;
  try {
    mr.rkey = mr.remote_handle.emplace(regions.add(with_key(mr.region, Region::Key::remote)));
  } catch (...) {
    opened.node().deregister(mr.handle, Api::verbs);
    throw;
  }
}

Mr* add_mr(Opened& opened, Call& call, ibv_pd* pd, const Region& region, std::shared_ptr<void> dma_buf) {
  if ((region.access & IBV_ACCESS_RELAXED_ORDERING) != 0) call.note("relaxed_ordering");
  require(region.length != 0 || !opened.engine->spec().quirks.refuses_empty_regions, EINVAL, "the region is empty");
  require(opened.mrs.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mr is reached");
  const Pages pages(region.address, dma_buf ? 0 : region.length);  // A dma-buf counts as no locked memory.
  return opened.mrs.add(opened, pages.bytes, [&](Mr& mr) {
    mr.region = region;
    add_keys(opened, mr);
    mr.name = "MR " + hex(mr.lkey);
    mr.context = pd->context;
    mr.pd = pd;
    mr.addr = region.address;
    mr.length = region.length;
    mr.dma_buf = std::move(dma_buf);
    ++to_mock(pd).users;
    protect_from_forks(pages, opened);
  });
}

// Only a memfd, or another file in shared memory, has seals.
std::shared_ptr<void> map_dma_buf(int fd, std::uint64_t offset, std::size_t length) {
  struct stat status {};
  if (::fstat(fd, &status) != 0) refuse_for_errno("the dma-buf's descriptor");
  require(::fcntl(fd, F_GET_SEALS) >= 0, EINVAL, "the descriptor is not a memfd, which the mock takes as a dma-buf");
  const auto size = static_cast<std::uint64_t>(status.st_size);
  require(length != 0 && offset <= size && length <= size - offset, EINVAL, "the range is not inside the dma-buf");
  void* mapping = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapping == MAP_FAILED) refuse_for_errno("mmap of the dma-buf");
  return {mapping, [size](void* start) { ::munmap(start, size); }};
}

}  // namespace

void Mr::remove_keys(Node& node) const {
  node.deregister(handle, Api::verbs);
  if (remote_handle) node.deregister(*remote_handle, Api::verbs);
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return create(Verb::alloc_pd, context, [&](Opened& opened, Call&) {
    require(opened.pds.size() < opened.engine->limits().max_pd, ENOMEM, "the device's max_pd is reached");
    return opened.pds.add(opened, 0, [&](Pd& pd) {
      pd.context = context;
      pd.handle = opened.node().new_number();
    });
  });
}

int ibv_dealloc_pd(ibv_pd* pd) {
  return control(Verb::dealloc_pd, pd, [&](Opened& opened) {
    require(to_mock(pd).users == 0, EBUSY, "memory regions, windows, address handles or queues still belong to it");
    opened.pds.remove(opened.node(), to_mock(pd));
  });
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned access) {
  return create(Verb::reg_mr, pd, [&](Opened& opened, Call& call) {
    call.note("for " + std::to_string(length) + " bytes at " + hex(reinterpret_cast<std::uintptr_t>(addr)));
    return add_mr(opened, call, pd, {pd->handle, addr, length, iova, access}, nullptr);
  });
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova, int fd,
                          int access) {
  return create(Verb::reg_dmabuf_mr, pd, [&](Opened& opened, Call& call) {
    call.note("for " + std::to_string(length) + " bytes at offset " + hex(offset) + " of descriptor " +
              std::to_string(fd));
    require((offset ^ iova) % static_cast<std::uint64_t>(::getpagesize()) == 0, EINVAL,
            "the iova and the offset lie at different places in their pages");
    std::shared_ptr<void> mapping = map_dma_buf(fd, offset, length);
    const Region region{pd->handle, static_cast<std::byte*>(mapping.get()) + offset, length, iova,
                        static_cast<unsigned>(access)};
    Mr* mr = add_mr(opened, call, pd, region, std::move(mapping));
    mr->addr = reinterpret_cast<void*>(offset);  // As in libibverbs.
    return mr;
  });
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, int access) {
  return ibv_reg_mr_iova2(pd, addr, length, iova, static_cast<unsigned>(access));
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
  return ibv_reg_mr_iova(pd, addr, length, reinterpret_cast<std::uintptr_t>(addr), access);
}

int ibv_rereg_mr(ibv_mr* mr, int flags, ibv_pd* pd, void* addr, std::size_t length, int access) {
  const auto changes = [flags](int what) { return (flags & what) != 0; };
  if (flags == 0 || flags > IBV_REREG_MR_FLAGS_SUPPORTED || (changes(IBV_REREG_MR_CHANGE_PD) && pd == nullptr) ||
      (changes(IBV_REREG_MR_CHANGE_TRANSLATION) && (addr == nullptr || length == 0)) ||
      (!changes(IBV_REREG_MR_CHANGE_ACCESS) && access != 0)) {
    errno = EINVAL;
    return IBV_REREG_MR_ERR_INPUT;
  }
  Call call(Verb::rereg_mr, to_mock(mr));
  const int error = control<Opened>(call, to_mock(mr), [&](Opened& opened) {
    ibv_pd* const domain = changes(IBV_REREG_MR_CHANGE_PD) ? pd : mr->pd;
    call.require_alive(to_mock(domain));
    require(!to_mock(mr).dma_buf, EOPNOTSUPP, "the region is of a dma-buf");
    require(domain->context == mr->context, EINVAL, "the PD belongs to another context");
    Region region = to_mock(mr).region;
    if (changes(IBV_REREG_MR_CHANGE_TRANSLATION)) {
      region = {0, addr, length, reinterpret_cast<std::uintptr_t>(addr), region.access, region.key};
    }
    if (changes(IBV_REREG_MR_CHANGE_ACCESS)) region.access = static_cast<std::uint32_t>(access);
    region.pd = domain->handle;
    check_region(region);

    const Pages before(mr->addr, mr->length);
    const Pages after(region.address, region.length);
    opened.mrs.change(opened.node(), to_mock(mr), after.bytes, [&] { opened.node().reregister(mr->handle, region); });
    if (const auto& rkey = to_mock(mr).remote_handle) {
      opened.node().reregister(*rkey, with_key(region, Region::Key::remote));
    }
    ++to_mock(domain).users;
    --to_mock(mr->pd).users;
    mr->pd = domain;
    to_mock(mr).region = region;
    mr->addr = region.address;
    mr->length = region.length;
    keep_from_children(after);
    return_to_children(before, opened);
  });
  return error != 0 ? IBV_REREG_MR_ERR_CMD : 0;
}

int ibv_dereg_mr(ibv_mr* mr) {
  return control(Verb::dereg_mr, mr, [&](Opened& opened) {
    const Pages pages(to_mock(mr).region.address, mr->length);
    to_mock(mr).remove_keys(opened.node());
    to_mock(mr).dma_buf.reset();
    --to_mock(mr->pd).users;
    opened.mrs.remove(opened.node(), to_mock(mr));
    return_to_children(pages, opened);
  });
}
