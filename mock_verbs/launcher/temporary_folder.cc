#include "mock_verbs/launcher/temporary_folder.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "mock_verbs/fabric/launch_state.h"

namespace cqpoll::mock {
namespace {

void wait_for_end_of(const Descriptor& socket) {
  char byte = 0;
  while (::read(socket.get(), &byte, 1) < 0 && errno == EINTR) {
  }
}

[[noreturn]] void remove_when_closed(const std::filesystem::path& folder, const Descriptor& socket) {
  sigset_t all;
  ::sigfillset(&all);
  ::sigprocmask(SIG_SETMASK, &all, nullptr);
  wait_for_end_of(socket);
  // A process of the launch that is still running may add a file meanwhile.
  for (int tries = 0; tries < 100; ++tries) {
    std::error_code error;
    std::filesystem::remove_all(folder, error);
    if (!error) break;
  }
  ::_exit(0);
}

}  // namespace

TemporaryFolder::TemporaryFolder() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) refuse_for_errno("socketpair");
  to_remover_ = Descriptor(ends[0]);
  const Descriptor to_launcher(ends[1]);

  std::string name = std::filesystem::canonical(std::filesystem::temp_directory_path()) / kTemporaryFolderPrefix;
  name += "XXXXXX";
  if (name.size() >= sizeof(Settings::temporary_folder)) refuse(ENAMETOOLONG, "the path is too long");
  if (::mkdtemp(name.data()) == nullptr) refuse_for_errno("mkdtemp");
  path_ = name;
  ::chmod(name.c_str(), 0755);  // A process of the launch may change its user.

  const pid_t child = ::fork();
  if (child == 0) {
    to_remover_ = Descriptor();
    ::setsid();
    if (::fork() == 0) remove_when_closed(path_, to_launcher);
    ::_exit(0);
  }
  if (child > 0) ::waitpid(child, nullptr, 0);
}

TemporaryFolder::~TemporaryFolder() {
  ::shutdown(to_remover_.get(), SHUT_WR);
  wait_for_end_of(to_remover_);
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);  // The remover may have been killed, or never have started.
}

}  // namespace cqpoll::mock
