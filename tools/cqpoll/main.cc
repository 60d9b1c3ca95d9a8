#include <exception>
#include <iostream>
#include <string_view>

#include "cqpoll/error.h"
#include "runtime/log.h"
#include "tools/cqpoll/commands.h"

namespace {

constexpr std::string_view kUsage = R"(usage: cqpoll COMMAND [OPTIONS]

  mock   run any program on a mock RDMA device
  perf   measure round trips or throughput between two processes

`cqpoll COMMAND --help` lists a command's options.
)";

}  // namespace

int main(int argc, char** argv) {
  using namespace cqpoll;
  const std::string_view command = argc > 1 ? argv[1] : "";
  try {
    if (command == "mock") return tool::run_mock(argc - 1, argv + 1);
    if (command == "perf") return tool::run_perf(argc - 1, argv + 1);
  } catch (const std::exception& failure) {
    std::cerr << "cqpoll " << command << ": " << failure.what() << '\n';
    const auto* error = dynamic_cast<const Error*>(&failure);
    return error != nullptr && error->code() == Errc::invalid_option ? tool::kMisused : tool::kFailed;
  }
  if (command == "--version") {
    std::cout << "cqpoll " CQPOLL_VERSION "\n";
  } else if (command == "--help" || command == "-h" || command == "help") {
    std::cout << kUsage;
  } else if (command.empty()) {
    std::cerr << kUsage;
    return tool::kMisused;
  } else {
    std::cerr << "cqpoll: " << detail::quoted(command) << " is not a command; choose mock or perf\n";
    return tool::kMisused;
  }
}
