// Protection domains and memory regions.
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
    if ((access & IBV_ACCESS_RELAXED_ORDERING) != 0) call.note("relaxed_ordering");
    require(length != 0 || !opened.engine->spec().quirks.refuses_empty_regions, EINVAL, "the region is empty");
    require(opened.mrs.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mr is reached");
    const Pages pages(addr, length);
    return opened.mrs.add(opened, pages.bytes, [&](Mr& mr) {
      mr.region = {pd->handle, addr, length, iova, access};
      add_keys(opened, mr);
      mr.name = "MR " + hex(mr.lkey);
      mr.context = pd->context;
      mr.pd = pd;
      mr.addr = addr;
      mr.length = length;
      ++to_mock(pd).users;
      protect_from_forks(pages, opened);
    });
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
    const Pages pages(mr->addr, mr->length);
    to_mock(mr).remove_keys(opened.node());
    --to_mock(mr->pd).users;
    opened.mrs.remove(opened.node(), to_mock(mr));
    return_to_children(pages, opened);
  });
}
