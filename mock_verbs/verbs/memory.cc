// Protection domains and memory regions.
#include "mock_verbs/verbs/call.h"

using namespace cqpoll::mock;
using namespace cqpoll::mock::verbs;

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return create(context, [&](Opened& opened) {
    require(opened.pds.size() < opened.engine->limits().max_pd, ENOMEM, "the device's max_pd is reached");
    return opened.pds.add([&](Pd& pd) {
      pd.context = context;
      pd.handle = opened.engine->node().new_domain();
    });
  });
}

int ibv_dealloc_pd(ibv_pd* pd) {
  return control(pd->context, [&](Opened& opened) {
    require(own(pd).users == 0, EBUSY, "memory regions or queues still belong to it");
    opened.pds.remove(own(pd));
  });
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, unsigned access) {
  return create(pd->context, [&](Opened& opened) {
    require(opened.mrs.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mr is reached");
    return opened.mrs.add([&](Mr& mr) {
      mr.lkey = mr.rkey = mr.handle = opened.engine->node().regions().add(pd->handle, addr, length, iova, access);
      mr.context = pd->context;
      mr.pd = pd;
      mr.addr = addr;
      mr.length = length;
      ++own(pd).users;
    });
  });
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova, int access) {
  return ibv_reg_mr_iova2(pd, addr, length, iova, static_cast<unsigned>(access));
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, std::size_t length, int access) {
  return ibv_reg_mr_iova(pd, addr, length, reinterpret_cast<std::uintptr_t>(addr), access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  return control(mr->context, [&](Opened& opened) {
    opened.engine->node().deregister(mr->handle);
    --own(mr->pd).users;
    opened.mrs.remove(own(mr));
  });
}
