#include "mock_verbs/fabric/launch_state.h"

#include <unistd.h>

#include "mock_verbs/fabric/descriptor.h"

namespace cqpoll::mock {

void print_line(const std::string& line) {
  const int error = errno;
  const std::string whole = "cqpoll mock[" + std::to_string(::getpid()) + "]: " + line + "\n";
  write_uncancelled(STDERR_FILENO, whole.data(), whole.size());
  errno = error;
}

void LaunchState::add(const Fault& fault) {
  const std::uint32_t index = fault_count_.load();
  if (index == faults_.size()) refuse(EINVAL, "a launch or test can have at most 256 faults");
  faults_[index].fault = fault;
  faults_[index].armed_at = Clock::now();
  fault_count_.store(index + 1);
}

std::vector<std::string> LaunchState::unfired_faults() {
  std::vector<std::string> specs;
  for (const ArmedFault& armed : faults()) {
    if (!armed.fired.load() && !armed.disarmed.load()) specs.emplace_back(armed.fault.spec.data());
  }
  return specs;
}

void LaunchState::report_misuse(const std::string& sentence) {
  if (!settings.strict) return;
  const std::uint32_t index = misuse_count_.fetch_add(1);
  if (index == misuses_.size()) print_line("further misuse is counted, but not shown");
  if (index >= misuses_.size()) return;
  sentence.copy(misuses_[index].text.data(), misuses_[index].text.size() - 1);
  misuses_[index].written.store(true);
  print_line("misuse: " + sentence);
}

std::string LaunchState::misuse(std::uint32_t index) const {
  return index < misuses_.size() && misuses_[index].written.load() ? misuses_[index].text.data() : "(not kept)";
}

void LaunchState::warn(const std::string& sentence) const {
  if (settings.strict) print_line("warning: " + sentence);
}

void LaunchState::trace(const std::string& line) const {
  if (settings.trace) print_line(line);
}

}  // namespace cqpoll::mock
