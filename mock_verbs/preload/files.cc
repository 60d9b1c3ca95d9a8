// The C library's calls that take a path. Each gives the mock's tree for a path in /sys or /dev/infiniband.
//
// Every definition has another name in the source, because the C library's headers declare these functions in ways
// that change from release to release. A structure that is only passed on is a void pointer here.
#include <fcntl.h>
#include <glob.h>

#include <cstdarg>
#include <span>

#include "mock_verbs/preload/next.h"
#include "mock_verbs/preload/redirect.h"

namespace cqpoll::mock {
namespace {

// This is not inlined, so that the other calls do not need the Redirection's page of stack.
template <class Call>
[[gnu::noinline]] auto redirected(const char* path, Call call) {
  return call(Redirection(path).path());
}

template <SymbolName name, class Result, class... Rest>
Result on_path(const char* path, Rest... rest) {
  const auto call = [=](const char* real) { return next<name, Result(const char*, Rest...)>()(real, rest...); };
  return may_be_redirected(path) ? redirected(path, call) : call(path);
}

template <SymbolName name, class Result, class... Rest>
Result at_path(int folder, const char* path, Rest... rest) {
  const auto call = [=](const char* real) {
    return next<name, Result(int, const char*, Rest...)>()(folder, real, rest...);
  };
  return may_be_redirected(path) ? redirected(path, call) : call(path);
}

bool takes_mode(int flags) { return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE; }

// dlsym() may give realpath() in its oldest version, which refuses a null buffer. This call has only one version.
char* resolve(const char* path, char* buffer, std::size_t size) {
  const auto call = next<"__realpath_chk", char*(const char*, char*, std::size_t)>();
  if (!may_be_redirected(path)) return call(path, buffer, size);
  const Redirection redirection(path);
  char* const result = call(redirection.path(), buffer, size);
  redirection.restore(result);
  return result;
}

int expand(const char* pattern, int flags, void* on_error, glob_t* found) {
  const auto call =
      reinterpret_cast<int (*)(const char*, int, void*, glob_t*)>(::dlvsym(RTLD_NEXT, "glob", "GLIBC_2.27"));
  if (!may_be_redirected(pattern)) return call(pattern, flags, on_error, found);
  const Redirection redirection(pattern);
  const int error = call(redirection.path(), flags, on_error, found);
  if (error != 0) return error;
  for (char* path : std::span(found->gl_pathv + found->gl_offs, found->gl_pathc)) redirection.restore(path);
  return 0;
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists
#define INTERPOSE(Result, name, parameters)       \
  Result interposed_##name parameters asm(#name); \
  Result interposed_##name parameters
// NOLINTEND(bugprone-macro-parentheses)

INTERPOSE(int, open, (const char* path, int flags, ...)) {
  std::va_list more;
  va_start(more, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(more, mode_t) : 0;
  va_end(more);
  return on_path<"open", int>(path, flags, mode);
}
INTERPOSE(int, openat, (int folder, const char* path, int flags, ...)) {
  std::va_list more;
  va_start(more, flags);
  const mode_t mode = takes_mode(flags) ? va_arg(more, mode_t) : 0;
  va_end(more);
  return at_path<"openat", int>(folder, path, flags, mode);
}
INTERPOSE(void*, fopen, (const char* path, const char* mode)) { return on_path<"fopen", void*>(path, mode); }
INTERPOSE(void*, freopen, (const char* path, const char* mode, void* stream)) {
  return on_path<"freopen", void*>(path, mode, stream);
}
INTERPOSE(void*, opendir, (const char* path)) { return on_path<"opendir", void*>(path); }
INTERPOSE(int, scandir, (const char* path, void* names, void* filter, void* order)) {
  return on_path<"scandir", int>(path, names, filter, order);
}
INTERPOSE(int, scandirat, (int folder, const char* path, void* names, void* filter, void* order)) {
  return at_path<"scandirat", int>(folder, path, names, filter, order);
}
INTERPOSE(int, glob, (const char* pattern, int flags, void* on_error, glob_t* found)) {
  return expand(pattern, flags, on_error, found);
}
INTERPOSE(int, chdir, (const char* path)) { return on_path<"chdir", int>(path); }

INTERPOSE(int, stat, (const char* path, void* status)) { return on_path<"stat", int>(path, status); }
INTERPOSE(int, lstat, (const char* path, void* status)) { return on_path<"lstat", int>(path, status); }
INTERPOSE(int, fstatat, (int folder, const char* path, void* status, int flags)) {
  return at_path<"fstatat", int>(folder, path, status, flags);
}
INTERPOSE(int, statx, (int folder, const char* path, int flags, unsigned mask, void* status)) {
  return at_path<"statx", int>(folder, path, flags, mask, status);
}
INTERPOSE(int, statfs, (const char* path, void* status)) { return on_path<"statfs", int>(path, status); }
INTERPOSE(int, access, (const char* path, int mode)) { return on_path<"access", int>(path, mode); }
INTERPOSE(int, euidaccess, (const char* path, int mode)) { return on_path<"euidaccess", int>(path, mode); }
INTERPOSE(int, faccessat, (int folder, const char* path, int mode, int flags)) {
  return at_path<"faccessat", int>(folder, path, mode, flags);
}
INTERPOSE(ssize_t, getxattr, (const char* path, const char* name, void* value, std::size_t size)) {
  return on_path<"getxattr", ssize_t>(path, name, value, size);
}
INTERPOSE(ssize_t, lgetxattr, (const char* path, const char* name, void* value, std::size_t size)) {
  return on_path<"lgetxattr", ssize_t>(path, name, value, size);
}
INTERPOSE(ssize_t, listxattr, (const char* path, char* names, std::size_t size)) {
  return on_path<"listxattr", ssize_t>(path, names, size);
}
INTERPOSE(ssize_t, llistxattr, (const char* path, char* names, std::size_t size)) {
  return on_path<"llistxattr", ssize_t>(path, names, size);
}

INTERPOSE(ssize_t, readlink, (const char* path, char* target, std::size_t size)) {
  return on_path<"readlink", ssize_t>(path, target, size);
}
INTERPOSE(ssize_t, readlinkat, (int folder, const char* path, char* target, std::size_t size)) {
  return at_path<"readlinkat", ssize_t>(folder, path, target, size);
}
INTERPOSE(char*, realpath, (const char* path, char* buffer)) { return resolve(path, buffer, PATH_MAX); }
INTERPOSE(char*, canonicalize_file_name, (const char* path)) { return resolve(path, nullptr, PATH_MAX); }

// Programs that were built with _FORTIFY_SOURCE call these.
INTERPOSE(int, __open_2, (const char* path, int flags)) { return on_path<"__open_2", int>(path, flags); }
INTERPOSE(int, __openat_2, (int folder, const char* path, int flags)) {
  return at_path<"__openat_2", int>(folder, path, flags);
}
INTERPOSE(ssize_t, __readlink_chk, (const char* path, char* target, std::size_t size, std::size_t room)) {
  return on_path<"__readlink_chk", ssize_t>(path, target, size, room);
}
INTERPOSE(char*, __realpath_chk, (const char* path, char* buffer, std::size_t size)) {
  return resolve(path, buffer, size);
}

// Programs that were built for glibc before 2.33 call these. The 64-bit ports have only one layout of the structure.
INTERPOSE(int, __xstat, (int /*layout*/, const char* path, void* status)) { return interposed_stat(path, status); }
INTERPOSE(int, __lxstat, (int /*layout*/, const char* path, void* status)) { return interposed_lstat(path, status); }
INTERPOSE(int, __fxstatat, (int /*layout*/, int folder, const char* path, void* status, int flags)) {
  return interposed_fstatat(folder, path, status, flags);
}

// On the 64-bit ports, these are other names for the same functions.
#define ALIAS(other, name) [[gnu::alias(#name)]] decltype(interposed_##name) interposed_##other asm(#other);
ALIAS(open64, open)
ALIAS(openat64, openat)
ALIAS(fopen64, fopen)
ALIAS(freopen64, freopen)
ALIAS(scandir64, scandir)
ALIAS(scandirat64, scandirat)
ALIAS(statfs64, statfs)
ALIAS(glob64, glob)
ALIAS(stat64, stat)
ALIAS(lstat64, lstat)
ALIAS(fstatat64, fstatat)
ALIAS(eaccess, euidaccess)
ALIAS(__open64_2, __open_2)
ALIAS(__openat64_2, __openat_2)
ALIAS(__xstat64, __xstat)
ALIAS(__lxstat64, __lxstat)
ALIAS(__fxstatat64, __fxstatat)

}  // namespace cqpoll::mock
