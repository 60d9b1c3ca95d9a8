// A verbs program with the flaw that its argument names, for the tests of the launcher.
#include <infiniband/verbs.h>

#include <cstdlib>
#include <string_view>

namespace {
ibv_context* context = nullptr;
}

int main(int argc, char** argv) {
  const std::string_view flaw = argc > 1 ? argv[1] : "";
  if (flaw == "late-call") std::atexit([] { ibv_close_device(context); });
  ibv_device** devices = ibv_get_device_list(nullptr);
  context = ibv_open_device(devices[0]);
  ibv_free_device_list(devices);
  ibv_pd* pd = ibv_alloc_pd(context);
  if (pd == nullptr) return 3;
  if (flaw == "leak" || flaw == "late-call") return 0;
  ibv_dealloc_pd(pd);
  if (flaw == "double-free") ibv_dealloc_pd(pd);
  return ibv_close_device(context);
}
