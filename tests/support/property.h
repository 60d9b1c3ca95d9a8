#pragma once

// Runs RapidCheck properties inside GoogleTest. RapidCheck is slow to compile, so few files should include this header.
#include <gtest/gtest.h>
#include <rapidcheck/Assertions.h>
#include <rapidcheck/Gen.h>
#include <rapidcheck/detail/TestListenerAdapter.h>
#include <rapidcheck/gen/Build.h>
#include <rapidcheck/gen/Container.h>
#include <rapidcheck/gen/Numeric.h>
#include <rapidcheck/gen/Transform.h>

// Check.h needs the generators above, and does not include them.
#include <rapidcheck/Check.h>

#include <cstdlib>
#include <iostream>
#include <sstream>
#include <vector>

#include "tests/support/waiting.h"

namespace cqpoll::test {

// RapidCheck's own generators begin with tiny values and grow from case to case. Our properties run few cases, so the
// generators here use their whole range from the first case on. Numbers shrink towards 0, and lists towards empty.

inline rc::Gen<std::size_t> any_below(std::size_t limit) {
  return rc::gen::resize(rc::kNominalSize, rc::gen::inRange<std::size_t>(0, limit));
}

// Shrinks towards false.
inline rc::Gen<bool> true_once_in(std::size_t cases) {
  return rc::gen::map(any_below(cases), [cases](std::size_t value) { return value == cases - 1; });
}

// At least `least`, and below `least` + 2^`bits`. Every bit width is equally likely, so small values are common.
inline rc::Gen<std::size_t> any_size(std::size_t bits, std::size_t least = 0) {
  return rc::gen::apply(
      [bits, least](std::size_t width, std::size_t value) { return least + (value >> (bits - width)); },
      any_below(bits + 1), any_below(std::size_t{1} << bits));
}

template <class T>
rc::Gen<std::vector<T>> any_list(int longest, rc::Gen<T> element) {
  return rc::gen::resize(longest, rc::gen::container<std::vector<T>>(std::move(element)));
}

// Prints a failing case before it is shrunk. A failure that depends on timing may not recur during shrinking.
struct FirstFailurePrinter final : rc::detail::TestListenerAdapter {
  void onTestCaseFinished(const rc::detail::CaseDescription& finished) override {
    if (finished.result.type != rc::detail::CaseResult::Type::Failure) return;
    std::cerr << "Before shrinking: " << finished.result.description << '\n';
    for (const auto& [type, value] : finished.example()) std::cerr << value << '\n';
  }
};

struct Cases {
  int usual = 0;
  int exhaustive = 0;  // with CQPOLL_EXHAUSTIVE
};

// Fails the running test unless `property` holds in every case, and returns the number of cases that passed.
// The seed is fixed, so that CI is repeatable. RC_PARAMS overrides the defaults: RC_PARAMS="seed=7 max_success=500".
// rc::check() cannot do this, as its default seed is random and it has one number of cases for the whole program.
template <class Property>
int check_property(Cases cases, Property property) {
  rc::detail::Configuration config;
  config.testParams.seed = 1;
  config.testParams.maxSuccess = is_exhaustive() ? cases.exhaustive : cases.usual;
  if (const char* overrides = std::getenv("RC_PARAMS")) config = rc::detail::configFromString(overrides, config);

  FirstFailurePrinter printer;
  const rc::detail::TestResult result = rc::detail::checkTestable(std::move(property), rc::detail::TestMetadata{},
                                                                  config.testParams, printer, config.reproduce);
  if (result.is<rc::detail::SuccessResult>()) return result.get<rc::detail::SuccessResult>().numSuccess;
  std::ostringstream report;
  rc::detail::printResultMessage(result, report);
  ADD_FAILURE() << "With RC_PARAMS=\"" << rc::detail::configToMinimalString(config) << "\":\n" << report.str();
  return 0;
}

}  // namespace cqpoll::test
