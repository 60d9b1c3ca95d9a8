// Protection domains and memory regions.
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/verbs/fork_safety.h"
#include "mock_verbs/verbs/objects.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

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
    require(opened.mrs.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mr is reached");
    const Pages pages(addr, length);
    return opened.mrs.add(opened, pages.bytes, [&](Mr& mr) {
      mr.region = {pd->handle, addr, length, iova, access};
      mr.lkey = mr.rkey = mr.handle = opened.node().regions().add(mr.region);
      mr.name = "MR " + hex(mr.lkey);
      mr.context = pd->context;
      mr.pd = pd;
      mr.addr = addr;
      mr.length = length;
      ++to_mock(pd).users;
      keep_from_children(pages);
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
      region = {0, addr, length, reinterpret_cast<std::uintptr_t>(addr), region.access};
    }
    if (changes(IBV_REREG_MR_CHANGE_ACCESS)) region.access = static_cast<std::uint32_t>(access);
    region.pd = domain->handle;
    check_region(region);

    const Pages before(mr->addr, mr->length);
    const Pages after(region.address, region.length);
    opened.mrs.change(opened.node(), to_mock(mr), after.bytes, [&] { opened.node().reregister(mr->handle, region); });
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
    opened.node().deregister(mr->handle, Api::verbs);
    --to_mock(mr->pd).users;
    opened.mrs.remove(opened.node(), to_mock(mr));
    return_to_children(pages, opened);
  });
}
