#include <algorithm>
#include <array>
#include <exception>
#include <iomanip>
#include <iostream>

#include "cqpoll/error.h"
#include "runtime/log.h"
#include "runtime/system.h"
#include "tools/cqpoll/command_line.h"
#include "tools/cqpoll/commands.h"

namespace cqpoll::tool {
namespace {

struct Command {
  std::string_view name;
  int (*run)(int argc, char** argv);
  std::string_view job;
};

constexpr std::array<Command, 3> kCommands{{
    {"doctor", run_doctor, "tell whether this machine can use RDMA, and how to mend it"},
    {"mock", run_mock, "run any program on a mock RDMA device"},
    {"perf", run_perf, "measure round trips or throughput between two processes"},
}};

void print_usage(std::ostream& out) {
  out << "usage: cqpoll COMMAND [OPTIONS]\n\n";
  for (const Command& command : kCommands)
    out << "  " << std::left << std::setw(8) << command.name << command.job << '\n';
  out << "\n`cqpoll COMMAND --help` lists a command's options, and `cqpoll --version` gives the version.\n";
}

int run(const Command& command, int argc, char** argv) try {
  return command.run(argc, argv);
} catch (const std::exception& failure) {
  std::cerr << "cqpoll " << command.name << ": " << failure.what() << '\n';
  const auto* error = dynamic_cast<const Error*>(&failure);
  return error != nullptr && error->code() == Errc::invalid_option ? kMisused : kFailed;
}

int dispatch(int argc, char** argv) {
  const std::string_view word = argc > 1 ? argv[1] : "";
  if (word == "help" && argc > 2) {
    std::string help = "--help";
    std::array<char*, 4> turned{argv[0], argv[2], help.data(), nullptr};
    return dispatch(3, turned.data());
  }
  if (const auto* command = std::ranges::find(kCommands, word, &Command::name); command != kCommands.end())
    return run(*command, argc - 1, argv + 1);
  if (word == "--version") {
    std::cout << kVersionLine;
    return 0;
  }
  if (word.empty() || word == "--help" || word == "-h" || word == "help") {
    print_usage(word.empty() ? std::cerr : std::cout);
    return word.empty() ? kMisused : 0;
  }
  std::vector<std::string> names(kCommands.size());
  std::ranges::transform(kCommands, names.begin(), &Command::name);
  const std::string hint = suggestion(word, names);
  std::cerr << "cqpoll: " << detail::in_quotes(word) << " is not a command"
            << (hint.empty() ? "; choose from " + detail::joined(names, ", ") : hint) << '\n';
  return kMisused;
}

}  // namespace
}  // namespace cqpoll::tool

int main(int argc, char** argv) {
  // The launcher leaves closed descriptors closed, so that its command gets what it would have got without it.
  if (argc < 2 || std::string_view(argv[1]) != "mock") cqpoll::detail::reserve_standard_descriptors();
  return cqpoll::tool::dispatch(argc, argv);
}
