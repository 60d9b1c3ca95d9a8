#include "mock_verbs/fabric/fault.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {

const std::string_view kFaultForms =
    R"(  fail:VERB[,errno=NAME][,nth=N][,times=N|all]       that call fails
  status:STATUS[,on=recv][,nth=N][,times=N|all]      a send request, or the receive that it takes, completes so
  delay:TIME[,call=VERB][,nth=N][,times=N|all]       send requests, or that call, are held up
  blackhole[:DEVICE[/PORT]][,WHEN][,for=TIME]        the link drops everything, silently
  flap[:DEVICE[/PORT]][,WHEN][,for=TIME]             the port goes down, and comes up (by default after 1s)
  remove[:DEVICE][,WHEN][,for=TIME]                  the device is removed, and added again
  memlock:BYTES                                      each process may lock only so much memory
  exithook                                           the provider shuts down in an exit handler of its own
  oldkernel                                          as before Linux 5.9, a fork needs an earlier ibv_fork_init
  WHEN is after=TIME, nth=N (the Nth send request), or call=VERB[,nth=N]; without it, at once
  call=control stands for every call that a real driver hands to the kernel)";

namespace {

using Kind = Fault::Kind;
using Trigger = Fault::Trigger;

constexpr std::array kKindNames{"fail",   "status",  "delay",    "blackhole", "flap",
                                "remove", "memlock", "exithook", "oldkernel"};

// The statuses whose URMA names differ from their verbs names.
constexpr std::array<std::pair<const char*, ibv_wc_status>, 6> kUrmaStatuses{
    {{"loc_operation_err", IBV_WC_LOC_QP_OP_ERR},
     {"rem_unsupported_req_err", IBV_WC_REM_INV_REQ_ERR},
     {"rem_operation_err", IBV_WC_REM_OP_ERR},
     {"rem_access_abort_err", IBV_WC_REM_ACCESS_ERR},
     {"ack_timeout_err", IBV_WC_RETRY_EXC_ERR},
     {"rnr_retry_cnt_exc_err", IBV_WC_RNR_RETRY_EXC_ERR}}};

template <class List>
std::optional<std::size_t> index_in(const List& names, std::string_view name) {
  const auto found = std::find_if(names.begin(), names.end(), [&](const char* each) { return lowered(each) == name; });
  return found != names.end() ? std::optional(static_cast<std::size_t>(found - names.begin())) : std::nullopt;
}

// The NAME=VALUE parts of a fault spec. The parser takes out each part that it understands, so any part that is left
// over is an error.
class Options {
 public:
  explicit Options(std::string_view text) {
    while (!text.empty()) {
      std::string_view value = take_until(text, ',');
      const std::string name = lowered(take_until(value, '='));
      if (!values_.emplace(name, trimmed(value)).second) refuse(EINVAL, in_quotes(name) + " is given twice");
    }
  }

  std::optional<std::string_view> take(const std::string& name) {
    const auto entry = values_.extract(name);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  void expect_no_more() const {
    if (!values_.empty()) refuse(EINVAL, in_quotes(values_.begin()->first) + " does not belong in this fault");
  }

 private:
  std::map<std::string, std::string_view> values_;
};

std::uint64_t parse_errno(std::string_view name) {
  for (int error = 1; error < 256; ++error) {
    const char* known = ::strerrorname_np(error);
    if (known != nullptr && lowered(known) == lowered(name)) return static_cast<std::uint64_t>(error);
  }
  refuse(EINVAL, in_quotes(name) + " is not the name of an errno, such as ENOMEM");
}

std::uint64_t parse_status(std::string_view text) {
  const std::string name = lowered(text);
  for (const auto& [urma, status] : kUrmaStatuses) {
    if (name == urma || name == std::string("urma_cr_") + urma) return status;
  }
  const auto status = index_in(kStatusNames, name.starts_with("ibv_wc_") ? name.substr(7) : name);
  if (status.value_or(0) != 0) return *status;
  refuse(EINVAL,
         in_quotes(text) + " is not an error status; choose from " + listed(std::span(kStatusNames).subspan(1)));
}

// Reads `nth` and `times`. Returns whether either option was given.
bool read_count(Fault& fault, Options& options) {
  const auto nth = options.take("nth");
  const auto times = options.take("times");
  if (nth) fault.nth = parse_number(*nth, 1, Fault::kEveryTime);
  if (times) fault.times = *times == "all" ? Fault::kEveryTime : parse_number(*times, 1, Fault::kEveryTime);
  return nth || times;
}

void read_trigger(Fault& fault, Options& options) {
  const auto call = options.take("call");
  fault.trigger = call ? Trigger::control_call : Trigger::request;
  if (!call || lowered(*call) == "control") return;
  fault.trigger = Trigger::call;
  fault.verb = parse_verb(*call);
}

void read_failure(Fault& fault, std::string_view verb, Options& options) {
  fault.trigger = Trigger::call;
  fault.verb = parse_verb(verb);
  const std::string name = name_of(fault.verb, Api::verbs);
  if (name.starts_with("ibv_ack")) refuse(EINVAL, name + " has no way to fail");
  const bool needs_memory = name.find("_create_") != std::string::npos || name.starts_with("ibv_post") ||
                            name.starts_with("ibv_alloc") || fault.verb == Verb::reg_mr;
  fault.value = parse_errno(options.take("errno").value_or(needs_memory ? "ENOMEM" : "EIO"));
  read_count(fault, options);
}

void read_place(Fault& fault, std::string_view place, const Machine& machine) {
  const std::string_view name = take_until(place, '/');
  std::vector<std::string> names;
  for (std::uint32_t index = 0; index < machine.device_count; ++index) {
    names.emplace_back(machine.devices[index].name.data());
    if (names.back() == name) fault.device = index;
  }
  if (!fault.device) refuse(EINVAL, "there is no device " + in_quotes(name) + "; choose from " + listed(names));
  if (place.empty()) return;
  if (fault.kind == Kind::remove) refuse(EINVAL, "a device is removed whole, so name no port");
  fault.port = static_cast<std::uint32_t>(parse_number(place, 1, machine.devices[*fault.device].port_count));
}

void read_outage(Fault& fault, Options& options) {
  if (fault.kind == Kind::flap) fault.duration = std::chrono::seconds(1);
  if (const auto length = options.take("for")) fault.duration = parse_duration(*length);
  read_trigger(fault, options);
  const auto nth = options.take("nth");
  if (nth) fault.nth = parse_number(*nth, 1, Fault::kEveryTime);
  if (nth || fault.trigger != Trigger::request) return;
  fault.trigger = Trigger::time;
  fault.after = parse_duration(options.take("after").value_or("0s"));
}

Fault read(std::string_view spec, const Machine& machine) {
  const std::size_t kind_ends = std::min(spec.find_first_of(":,"), spec.size());
  const auto kind = index_in(kKindNames, lowered(trimmed(spec.substr(0, kind_ends))));
  if (!kind) refuse(EINVAL, in_quotes(spec.substr(0, kind_ends)) + " is not a kind of fault");
  std::string_view rest = spec.substr(std::min(kind_ends + 1, spec.size()));
  const bool has_subject = rest.substr(0, rest.find(',')).find('=') == std::string_view::npos;
  const std::string_view subject = has_subject ? take_until(rest, ',') : "";
  Options options(rest);

  Fault fault{.kind = static_cast<Kind>(*kind)};
  if (fault.kind == Kind::fail) {
    read_failure(fault, subject, options);
  } else if (fault.kind == Kind::status) {
    const std::string_view side = options.take("on").value_or("send");
    if (side != "send" && side != "recv") refuse(EINVAL, "on= takes send or recv, not " + in_quotes(side));
    fault.trigger = side == "recv" ? Trigger::message : Trigger::request;
    fault.value = parse_status(subject);
    read_count(fault, options);
  } else if (fault.kind == Kind::delay) {
    fault.duration = parse_duration(subject);
    read_trigger(fault, options);
    if (!read_count(fault, options)) fault.times = Fault::kEveryTime;
  } else if (fault.kind == Kind::memlock) {
    fault.value = parse_number(subject, 0, std::uint64_t{1} << 50);
  } else if (fault.kind != Kind::exithook && fault.kind != Kind::oldkernel) {
    if (!subject.empty()) read_place(fault, subject, machine);
    read_outage(fault, options);
  } else if (!subject.empty()) {
    refuse(EINVAL, in_quotes(subject) + " does not belong in this fault");
  }
  options.expect_no_more();
  return fault;
}

}  // namespace

Fault parse_fault(std::string_view spec, const Machine& machine) try {
  Fault fault = read(trimmed(spec), machine);
  trimmed(spec).copy(fault.spec.data(), fault.spec.size() - 1);
  return fault;
} catch (const Refusal& refusal) {
  refuse(EINVAL,
         "bad fault " + in_quotes(spec) + ": " + refusal.what() + ". The forms are:\n" + std::string(kFaultForms));
}

}  // namespace cqpoll::mock
