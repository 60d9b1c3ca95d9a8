#include <gflags/gflags.h>

#include <algorithm>

#include "cqpoll/flags.h"
#include "tools/cqpoll/command_line.h"
#include "tools/cqpoll/commands.h"
#include "tools/cqpoll/doctor/findings.h"

DEFINE_string(peer, "", "HOST:PORT of a running listener; try every pair of RDMA paths to it");

namespace cqpoll::tool {
namespace {

constexpr std::string_view kDoctorUsage = R"(usage: cqpoll doctor [OPTIONS]

Lists this machine's RDMA devices and limits, tests each usable port on loopback, tells what a program with the same
--urma_* flags would choose, and gives a remedy for each problem. Exits with 1 if that program would not get working RDMA.
)";

}  // namespace

int run_doctor(int argc, char** argv) {
  std::vector<std::string> misreadings;
  if (!parse_command_line(argc, argv, {.text = kDoctorUsage, .flags = {"json", "peer"}, .misreadings = &misreadings}))
    return 0;
  const RuntimeOptions runtime = options_from_flags();
  const TransportOptions transport = transport_options_from_flags();
  Findings findings = examine(runtime, transport);
  if (!FLAGS_peer.empty()) findings.peer = examine_peer(transport, FLAGS_peer);
  findings.flag_file_misreadings = std::move(misreadings);
  findings.problems = diagnose(findings, runtime.groups.front(), transport);
  FLAGS_json ? print_json(findings) : print_text(findings);
  return std::ranges::any_of(findings.problems, &Problem::is_error) ? kFailed : 0;
}

}  // namespace cqpoll::tool
