// Only a kernel can make the character devices in /dev/infiniband, and some programs, such as UCX, skip a device unless
// they can see its node. This library is preloaded, and answers stat and access for those names with /dev/null.
#include <dlfcn.h>

#include <cstring>

namespace {

const char* redirected(const char* path) {
  constexpr char kVerbs[] = "/dev/infiniband/uverbs";
  const bool is_node = path != nullptr && (std::strncmp(path, kVerbs, sizeof(kVerbs) - 1) == 0 ||
                                           std::strcmp(path, "/dev/infiniband/rdma_cm") == 0);
  return is_node ? "/dev/null" : path;
}

// Looked up at load, as these are called from signal handlers; and again if another library's constructor comes first.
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

// What programs call that were built before glibc 2.33. Its 64-bit ports have one layout, so `version` says nothing.
int __xstat(int /*version*/, const char* path, void* status) { return stat(path, status); }
int __xstat64(int /*version*/, const char* path, void* status) { return stat64(path, status); }

// For programs whose environment loses the launcher's ASAN_OPTIONS.
const char* __asan_default_options() { return "verify_asan_link_order=0"; }

}  // extern "C"
