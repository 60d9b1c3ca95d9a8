// The interposer's only call into the mock.
#include <cstdio>

#include "mock_verbs/fabric/fault_injection.h"
#include "mock_verbs/fabric/sysfs.h"
#include "mock_verbs/front/registry.h"

using namespace cqpoll::mock;

// Updates the current fabric's sysfs tree, and writes the path of its root to `root`. Returns false if there is no
// tree.
extern "C" bool cqpoll_mock_sysfs_root(char* root, std::size_t size) noexcept try {
  const std::shared_ptr<Fabric> fabric = current_fabric();
  advance_outages(*fabric);
  if (!update_sysfs(*fabric)) return false;
  std::snprintf(root, size, "%s", sysfs_root(*fabric).c_str());
  return true;
} catch (const std::exception&) {
  return false;
}
