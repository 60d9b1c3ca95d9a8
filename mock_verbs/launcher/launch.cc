#include "mock_verbs/launcher/launch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>

#include "mock_verbs/fabric/fabric.h"
#include "mock_verbs/fabric/machine_file.h"
#include "mock_verbs/fabric/sysfs.h"
#include "mock_verbs/fabric/text.h"
#include "mock_verbs/fabric/vendor.h"
#include "mock_verbs/launcher/environment.h"
#include "mock_verbs/launcher/shared_name.h"
#include "mock_verbs/launcher/temporary_folder.h"

namespace cqpoll::mock {
namespace {

constexpr int kCannotRun = 126;  // A shell uses the same two exit codes.
constexpr int kNotFound = 127;

// The job-control signals are not taken, because the terminal stops and continues the whole process group.
sigset_t signals_to_take() {
  sigset_t signals;
  ::sigfillset(&signals);
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU, SIGCONT}) ::sigdelset(&signals, signal);
  return signals;
}

// The command can run without the folder, as it must on a read-only file system. Another thread makes it, because that
// forks, and scripts take the first child in /proc/PID/task/PID/children for the command.
std::unique_ptr<TemporaryFolder> make_temporary_folder() try {
  return std::async(std::launch::async, [] { return std::make_unique<TemporaryFolder>(); }).get();
} catch (const std::system_error& error) {
  print_line("/sys/class/infiniband will not show the mock, for lack of a temporary folder (" + error.code().message() +
             "); set TMPDIR to one");
  return nullptr;
}

[[noreturn]] void exec_command(std::vector<std::string> command, const Fabric& fabric, pid_t launcher) {
  // The launcher cannot forward SIGKILL, so ask the kernel to kill the command when the launcher dies.
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != launcher) ::_exit(kCannotRun);
  for (const int fd : fabric.descriptors()) ::fcntl(fd, F_SETFD, 0);
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  ::execvp(arguments[0], arguments.data());
  const int error = errno;
  std::fprintf(stderr, "cqpoll mock: cannot run %s: %s\n", in_quotes(arguments[0]).c_str(), std::strerror(error));
  ::_exit(error == ENOENT ? kNotFound : kCannotRun);
}

int wait_for(pid_t child, const Descriptor& signals, const SharedName* name) {
  for (;;) {
    std::array<pollfd, 2> waits{{{signals.get(), POLLIN, 0}, {name != nullptr ? name->descriptor() : -1, POLLIN, 0}}};
    if (::poll(waits.data(), waits.size(), -1) < 0 && errno != EINTR) refuse_for_errno("poll");
    if (name != nullptr && waits[1].revents != 0) name->serve_joining_launcher();
    for (;;) {
      signalfd_siginfo signal{};
      if (::read(signals.get(), &signal, sizeof(signal)) <= 0) break;
      // The terminal signals the whole process group, so the command has already received a signal from the terminal.
      const bool from_terminal = signal.ssi_code == SI_KERNEL && signal.ssi_signo != SIGHUP;
      if (signal.ssi_signo != SIGCHLD && !from_terminal) ::kill(child, static_cast<int>(signal.ssi_signo));
    }
    if (int status = 0; ::waitpid(child, &status, WNOHANG) == child) return status;
  }
}

// A command that could not be run has been reported, and cqpoll's own commands name the cause of a failure in one line.
bool is_explained(const Launch& launch, int status) {
  const auto is_cqpoll = [](const std::filesystem::path& word) { return word.filename() == "cqpoll"; };
  return status == W_EXITCODE(kCannotRun, 0) || status == W_EXITCODE(kNotFound, 0) ||
         (status != 0 && std::ranges::any_of(launch.command, is_cqpoll));
}

int final_status(const Launch& launch, LaunchState& launch_state, int status) {
  const int failure = status != 0 ? status : W_EXITCODE(1, 0);
  for (const std::string& spec : launch_state.unfired_faults()) {
    print_line("the fault " + in_quotes(spec) + " never fired");
  }
  if (!launch_state.has_opened_device.load() && !is_explained(launch, status)) {
    print_line(
        "no process opened a mock device; if one should have, see that it is not static or setuid, and that it keeps "
        "LD_PRELOAD and " +
        std::string(kFabricVariable));
    if (launch.requires_device) status = failure;
  }
  if (launch_state.misuse_count() == 0) return status;
  print_line("strict mode found " + std::to_string(launch_state.misuse_count()) +
             " misuse(s); the first: " + launch_state.misuse(0));
  return failure;
}

Machine machine_of(const Launch& launch) {
  if (!launch.vendor.empty()) device_of_vendor(launch.vendor);  // A wrong name is not to be blamed on the file.
  if (launch.machine_file) return read_machine_file(*launch.machine_file, launch.vendor);
  return launch.vendor.empty() ? default_machine({}) : machine_of_vendor(launch.vendor);
}

}  // namespace

int run(const Launch& launch) {
  if (!std::filesystem::exists(launch.library_directory / "libibverbs.so.1")) {
    refuse(ENOENT, "the mock's libibverbs.so.1 is not in " + launch.library_directory.string() + "; build it first");
  }
  const Machine machine = machine_of(launch);
  // This comes first, so that the process which removes the folder inherits none of the fabric's descriptors.
  const std::unique_ptr<TemporaryFolder> temporary = launch.preloads ? make_temporary_folder() : nullptr;
  SharedFile file = Fabric::create_file(machine);
  std::unique_ptr<SharedName> name;
  if (!launch.fabric_name.empty()) name = std::make_unique<SharedName>(launch.fabric_name, file);
  Settings settings = launch.settings;
  settings.instrumented = settings.strict || settings.trace || settings.chaos_seed || !launch.faults.empty();
  trimmed(launch.vendor).copy(settings.vendor.data(), settings.vendor.size() - 1);
  if (temporary)
    temporary->path().string().copy(settings.temporary_folder.data(), settings.temporary_folder.size() - 1);
  const std::shared_ptr<Fabric> fabric = Fabric::begin(std::move(file), settings);
  if ((launch.machine_file || !launch.vendor.empty()) && fabric->machine() != machine) {
    refuse(EINVAL, "that fabric is running with another machine; give each launch the same --machine and --vendor");
  }
  for (const std::string& spec : launch.faults) fabric->launch_state().add(parse_fault(spec, fabric->machine()));
  // The tree is otherwise made on first use, which a process cannot do once it has given up root.
  if (temporary && ::geteuid() == 0) update_sysfs(*fabric);
  put_on_library_path(launch.library_directory);
  if (launch.preloads) preload_from(launch.library_directory, settings.temporary_folder.data());
  ::setenv(kFabricVariable, fabric->locator().c_str(), 1);

  const sigset_t taken = signals_to_take();
  sigset_t mask_before;
  ::sigprocmask(SIG_BLOCK, &taken, &mask_before);
  // If SIGCHLD were ignored, the kernel would discard the command's exit status.
  const sighandler_t sigchld_before = std::signal(SIGCHLD, SIG_DFL);
  const Descriptor signals(::signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
  const pid_t launcher = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) refuse_for_errno("fork");
  if (child != 0) return final_status(launch, fabric->launch_state(), wait_for(child, signals, name.get()));
  std::signal(SIGCHLD, sigchld_before);
  ::sigprocmask(SIG_SETMASK, &mask_before, nullptr);
  exec_command(launch.command, *fabric, launcher);
}

void exit_like(int wait_status) {
  if (WIFEXITED(wait_status)) std::exit(WEXITSTATUS(wait_status));
  const int signal = WTERMSIG(wait_status);
  const rlimit no_core{0, 0};  // A core dump of the launcher would overwrite the command's core dump.
  ::setrlimit(RLIMIT_CORE, &no_core);
  std::signal(signal, SIG_DFL);
  sigset_t only;
  ::sigemptyset(&only);
  ::sigaddset(&only, signal);
  ::sigprocmask(SIG_UNBLOCK, &only, nullptr);
  ::raise(signal);
  std::exit(128 + signal);
}

}  // namespace cqpoll::mock
