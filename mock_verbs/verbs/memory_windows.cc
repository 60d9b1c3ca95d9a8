// Memory windows. Programs reach these functions through the context's operations.
#include "mock_verbs/verbs/memory_windows.h"

#include "mock_verbs/fabric/text.h"
#include "mock_verbs/verbs/instrumented_data_path.h"
#include "mock_verbs/verbs/objects.h"

namespace cqpoll::mock::verbs {
namespace {

ibv_mw* alloc_mw(ibv_pd* pd, ibv_mw_type type) noexcept {
  return create(Verb::alloc_mw, pd, [&](Opened& opened, Call&) {
    require(type == IBV_MW_TYPE_1 || type == IBV_MW_TYPE_2, EINVAL, "a window is of type 1 or 2");
    require(opened.mws.size() < opened.engine->limits().max_mr, ENOMEM, "the device's max_mw is reached");
    return opened.mws.add(opened, 0, [&](Mw& mw) {
      mw.rkey = mw.handle = opened.node().windows().add(pd->handle, type);
      mw.name = "MW " + hex(mw.handle);
      mw.context = pd->context;
      mw.pd = pd;
      mw.type = type;
      ++to_mock(pd).users;
    });
  });
}

int dealloc_mw(ibv_mw* mw) noexcept {
  return control(Verb::dealloc_mw, mw, [&](Opened& opened) {
    opened.node().windows().remove(mw->handle);
    --to_mock(mw->pd).users;
    opened.mws.remove(opened.node(), to_mock(mw));
  });
}

int bind_mw(ibv_qp* qp, ibv_mw* mw, ibv_mw_bind* wanted) noexcept {
  ibv_send_wr request{.wr_id = wanted->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = wanted->send_flags};
  request.bind_mw = {mw, ibv_inc_rkey(mw->rkey), wanted->bind_info};
  const int error = post_whole_list(qp, &request);
  if (error == 0) mw->rkey = request.bind_mw.rkey;
  return error;
}

}  // namespace

void install_windows(ibv_context_ops& ops) {
  ops.alloc_mw = alloc_mw;
  ops.dealloc_mw = dealloc_mw;
  ops.bind_mw = bind_mw;
}

}  // namespace cqpoll::mock::verbs
