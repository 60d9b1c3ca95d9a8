#include <getopt.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iostream>

#include "cqpoll/error.h"
#include "mock_verbs/launcher/launch.h"
#include "runtime/log.h"
#include "tools/cqpoll/command_line.h"
#include "tools/cqpoll/commands.h"

namespace cqpoll::tool {
namespace {

constexpr std::string_view kMockUsage = R"(usage: cqpoll mock [OPTIONS] -- COMMAND...

Runs COMMAND, and its children, with a mock RDMA device in place of libibverbs, librdmacm and liburma.
Signals are passed on to it, and its exit status is passed back.

  --strict         explain each misuse of verbs, and fail if there was any
  --require-device fail unless some process opens a mock device
  --trace          print the calls and completions
  --chaos=SEED     do all that hardware may do and a fast loopback never does
  --fault=SPEC     inject a fault; may be repeated
  --vendor=NAME    behave as that driver does: mlx5, bnxt_re, irdma, hns, erdma or udma
  --machine=FILE   take the devices, ports and limits from this file
  --copy=PATH      auto, kernel or agent: how bytes reach another process
  --fabric=NAME    share the fabric with other launches of that name
  --no-preload     leave LD_PRELOAD alone; an RPATH then beats the mock, and /sys does not show it

A SPEC is one of:
)";

enum Letter : int {
  strict = 1,
  trace,
  chaos,
  fault,
  vendor,
  machine,
  copy,
  fabric,
  no_preload,
  require_device,
  version,
  help = 'h'
};

constexpr std::array<option, 13> kOptions{{{"strict", no_argument, nullptr, strict},
                                           {"trace", no_argument, nullptr, trace},
                                           {"chaos", required_argument, nullptr, chaos},
                                           {"fault", required_argument, nullptr, fault},
                                           {"vendor", required_argument, nullptr, vendor},
                                           {"machine", required_argument, nullptr, machine},
                                           {"copy", required_argument, nullptr, copy},
                                           {"fabric", required_argument, nullptr, fabric},
                                           {"no-preload", no_argument, nullptr, no_preload},
                                           {"require-device", no_argument, nullptr, require_device},
                                           {"version", no_argument, nullptr, version},
                                           {"help", no_argument, nullptr, help},
                                           {}}};

[[noreturn]] void refuse_with_hint(const std::string& problem) {
  throw Error(Errc::invalid_option, problem + " (see `cqpoll mock --help`)");
}

[[noreturn]] void refuse_unknown(std::string_view word) {
  std::vector<std::string> names(kOptions.size() - 1);
  std::transform(kOptions.begin(), kOptions.end() - 1, names.begin(),
                 [](const option& each) { return std::string("--") + each.name; });
  refuse_with_hint(detail::in_quotes(word) + " is not an option" + suggestion(word.substr(0, word.find('=')), names));
}

std::uint64_t parse_seed(std::string_view text) {
  std::uint64_t seed = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seed);
  if (error != std::errc() || end != text.end())
    refuse_with_hint("--chaos takes a whole number, not " + detail::in_quotes(text));
  return seed;
}

mock::CopyPath parse_copy_path(std::string_view text) {
  if (text == "kernel") return mock::CopyPath::kernel;
  if (text == "agent") return mock::CopyPath::agent;
  if (text != "auto") refuse_with_hint("--copy takes auto, kernel or agent, not " + detail::in_quotes(text));
  return mock::CopyPath::automatic;
}

void apply(int letter, const char* word, mock::Launch& launch) {
  if (letter == ':' || (optarg != nullptr && *optarg == '\0'))
    refuse_with_hint(detail::in_quotes(word) + " needs a value");
  const std::string value = optarg != nullptr ? optarg : "";
  switch (letter) {
    case strict: launch.settings.strict = true; break;
    case trace: launch.settings.trace = true; break;
    case chaos: launch.settings.chaos_seed = parse_seed(value); break;
    case fault: launch.faults.push_back(value); break;
    case vendor: launch.vendor = value; break;
    case machine: launch.machine_file = value; break;
    case copy: launch.settings.copy_path = parse_copy_path(value); break;
    case fabric: launch.fabric_name = value; break;
    case no_preload: launch.preloads = false; break;
    case require_device: launch.requires_device = true; break;
    default: refuse_unknown(word);
  }
}

}  // namespace

int run_mock(int argc, char** argv) {
  mock::Launch launch;
  for (int word = 1, letter = 0; (letter = ::getopt_long(argc, argv, "+:h", kOptions.data(), nullptr)) != -1;
       word = optind) {
    if (letter == help) {
      std::cout << kMockUsage << mock::kFaultForms << '\n';
      return 0;
    }
    if (letter == version) {
      std::cout << kVersionLine;
      return 0;
    }
    apply(letter, argv[word], launch);
  }
  if (optind == argc) refuse_with_hint("no command to run");
  launch.command.assign(argv + optind, argv + argc);
  launch.library_directory =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / CQPOLL_MOCK_DIRECTORY;
  try {
    mock::exit_like(mock::run(launch));
  } catch (const std::system_error& error) {
    throw Error(error.code() == std::errc::invalid_argument ? Errc::invalid_option : error.code(), error.what());
  }
}

}  // namespace cqpoll::tool
