#include "transport/backends/rdma/urma/urma_loader.h"

#include <dlfcn.h>
#include <sys/auxv.h>

#include <atomic>
#include <filesystem>

#include "runtime/process.h"

namespace cqpoll::detail {
namespace {

// The folders in which the module may be. The empty path makes the dynamic loader search its own path. For a prefix
// that the loader does not know, the next is the folder of this shared library, or lib/ beside this program's folder.
// The last is the folder in which the module was to be installed.
std::vector<std::filesystem::path> places() {
  if (::getauxval(AT_SECURE) != 0) return {"", CQPOLL_INSTALL_LIBDIR};
  Dl_info code{};
  const bool is_in_library = ::dladdr(reinterpret_cast<void*>(&places), &code) != 0 &&
                             std::string_view(code.dli_fname).find(".so") != std::string_view::npos;
  std::error_code unknown;
  const auto folder =
      std::filesystem::canonical(is_in_library ? code.dli_fname : "/proc/self/exe", unknown).parent_path();
  if (unknown) return {"", CQPOLL_INSTALL_LIBDIR};
  return {"", is_in_library ? folder : folder.parent_path() / "lib", CQPOLL_INSTALL_LIBDIR};
}

// The module is never unloaded.
void* load_module() {
  for (const std::filesystem::path& place : places()) {
    const std::string file = place / CQPOLL_URMA_MODULE;
    if (void* module = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return module;
    const std::string why = ::dlerror();
    const bool is_absent = why.starts_with(file + ": cannot open shared object file");
    if (is_absent) continue;
    throw Error(Errc::no_device, "the URMA module does not load: " + why + "; is UMDK 26.06 or later installed?");
  }
  throw Error(Errc::no_device, "the URMA module, " CQPOLL_URMA_MODULE ", is not installed; build with -DWITH_URMA=ON");
}

}  // namespace

nic::Library& load_urma_library() {
  // A lock here could deadlock: a plug-in's constructor may call this while it holds the dynamic loader's lock. If two
  // threads race, each makes a Library and only one stays in `loaded`. So leak() keeps them all reachable.
  static std::atomic<nic::Library*> loaded{nullptr};
  if (loaded.load() == nullptr) {
    auto* entry = reinterpret_cast<nic::ModuleEntry*>(::dlsym(load_module(), "cqpoll_urma_driver"));
    if (entry == nullptr) {
      throw Error(Errc::no_device, CQPOLL_URMA_MODULE " is not cqpoll's URMA module; install it again");
    }
    nic::Library* const library = entry(error_category());
    leak({std::shared_ptr<void>(), library});
    loaded.store(library);
  }
  return *loaded.load();
}

}  // namespace cqpoll::detail
