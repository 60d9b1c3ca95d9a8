// Only a kernel can create the character devices in /dev/infiniband, and some programs, such as UCX, skip a device
// unless they can see its node. The launcher preloads this library, which redirects stat() and access() for those paths
// to /dev/null.
#include <dlfcn.h>

#include <cstring>

namespace {

const char* redirected(const char* path) {
  constexpr char kVerbs[] = "/dev/infiniband/uverbs";
  const bool is_node = path != nullptr && (std::strncmp(path, kVerbs, sizeof(kVerbs) - 1) == 0 ||
                                           std::strcmp(path, "/dev/infiniband/rdma_cm") == 0);
  return is_node ? "/dev/null" : path;
}

// Calls the next definition of a function. The definition is looked up when this library is loaded, because signal
// handlers may call these functions. If another library's constructor makes a call before that, the definition is
// looked up during the call.
template <class... Arguments>
struct Next {
  explicit Next(const char* name) : call(find(name)) {}
  static auto find(const char* name) { return reinterpret_cast<int (*)(Arguments...)>(::dlsym(RTLD_NEXT, name)); }
  int operator()(const char* name, Arguments... arguments) const {
    return (call != nullptr ? call : find(name))(arguments...);
  }

  int (*call)(Arguments...);
};

const Next<const char*, int> next_access("access");
const Next<const char*, void*> next_stat("stat");
const Next<const char*, void*> next_stat64("stat64");

}  // namespace

extern "C" {

int access(const char* path, int mode) { return next_access("access", redirected(path), mode); }
int stat(const char* path, void* status) { return next_stat("stat", redirected(path), status); }
int stat64(const char* path, void* status) { return next_stat64("stat64", redirected(path), status); }

// Programs that were built before glibc 2.33 call these two functions instead of stat(). The 64-bit ports of glibc have
// only one layout of the structure, so `version` can be ignored.
int __xstat(int /*version*/, const char* path, void* status) { return stat(path, status); }
int __xstat64(int /*version*/, const char* path, void* status) { return stat64(path, status); }

// This default covers programs whose environment has lost the ASAN_OPTIONS that the launcher set.
const char* __asan_default_options() { return "verify_asan_link_order=0"; }

}  // extern "C"
