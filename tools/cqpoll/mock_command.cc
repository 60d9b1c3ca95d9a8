#include <getopt.h>

#include <array>
#include <iostream>

#include "cqpoll/error.h"
#include "mock_verbs/launcher/launch.h"
#include "runtime/log.h"
#include "tools/cqpoll/commands.h"

namespace cqpoll::tool {
namespace {

constexpr std::string_view kUsage = R"(usage: cqpoll mock [OPTIONS] -- COMMAND...

Runs COMMAND, and its children, with a mock RDMA device in place of libibverbs.
Signals are passed on to it, and its exit status is passed back.

  --fabric=NAME   share the fabric with other launches of that name
)";

[[noreturn]] void misused(const std::string& problem) {
  throw Error(Errc::invalid_option, problem + "; see `cqpoll mock --help`");
}

}  // namespace

int run_mock(int argc, char** argv) {
  constexpr std::array<option, 3> kOptions{
      {{"fabric", required_argument, nullptr, 'f'}, {"help", no_argument, nullptr, 'h'}, {}}};
  mock::Launch launch;
  for (int word = 1, letter = 0; (letter = ::getopt_long(argc, argv, "+:h", kOptions.data(), nullptr)) != -1;
       word = optind) {
    if (letter == 'h') {
      std::cout << kUsage;
      return 0;
    }
    if (letter == '?') misused(detail::quoted(argv[word]) + " is not an option");
    if (letter == ':' || *optarg == '\0') misused(detail::quoted(argv[word]) + " needs a value");
    launch.fabric_name = optarg;
  }
  if (optind == argc) misused("no command to run");
  launch.command.assign(argv + optind, argv + argc);
  launch.library_directory =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / CQPOLL_MOCK_DIRECTORY;
  mock::exit_like(mock::run(launch));
}

}  // namespace cqpoll::tool
