// One connection with random options, messages, faults and endings.
#include <algorithm>
#include <array>

#include "cqpoll/mock.h"
#include "tests/support/property.h"
#include "tests/transport/peers.h"
#include "tests/transport/tuning.h"

namespace cqpoll::test {
namespace {

// Arrays with an element for each side have the client's first.
constexpr std::array kSideNames{"client", "server"};

// One side sends a message, and may then end the connection.
struct Step {
  enum class Ending { none, close, abort };

  friend std::ostream& operator<<(std::ostream& out, const Step& step) {
    out << kSideNames[step.side] << " sends " << step.size << " bytes";
    return out << (step.ending == Ending::none ? "" : step.ending == Ending::close ? " and closes" : " and aborts");
  }

  std::size_t side = 0;
  std::size_t size = 0;
  Ending ending = Ending::none;
};

rc::Gen<Step> any_step() {
  const auto ending = rc::gen::map(any_below(150), [](std::size_t draw) {
    return draw < 147 ? Step::Ending::none : draw < 149 ? Step::Ending::close : Step::Ending::abort;
  });
  return rc::gen::construct<Step>(any_below(2), any_size(15), ending);
}

// The spec of a fault in half of the cases, and otherwise an empty string.
rc::Gen<std::string> any_fault() {
  static constexpr std::array kFaults{"status:REM_OP_ERR", "status:LOC_PROT_ERR,on=recv", "fail:post_send",
                                      "fail:poll_cq", "blackhole"};
  const auto spec = [](bool has_fault, std::size_t kind, std::size_t nth) {
    return has_fault ? kFaults[kind] + (",nth=" + std::to_string(nth)) : std::string();
  };
  return rc::gen::apply(spec, true_once_in(2), any_below(kFaults.size()), any_size(7, 1));
}

// The members are drawn in order when a Scenario is constructed, which must happen inside a property.
struct Scenario {
  TransportOptions options_of(std::size_t side) const {
    TransportOptions options = tunings[side].options();
    options.backend = is_on_tcp ? Backend::tcp : backend_under_test();
    options.shared_receives = !has_own_receives[side];
    // Only a timeout reveals a black hole. Other cases keep the long default, which a loaded machine does not reach.
    if (fault.starts_with("blackhole")) options.peer_timeout = std::chrono::seconds(1);
    return options;
  }

  std::vector<Step> steps = *any_list(59, any_step()).as("steps");
  std::size_t closing_side = *any_below(2).as("the side that closes after the last step");
  std::string fault = *any_fault().as("fault");
  bool is_on_tcp = *true_once_in(4).as("on TCP");
  std::array<Tuning, 2> tunings{*any_tuning().as("client"), *any_tuning().as("server")};
  std::array<bool, 2> has_own_receives{*true_once_in(2).as("the client has its own receive queue"),
                                       *true_once_in(2).as("the server has its own receive queue")};
  std::size_t chaos_seed = *any_below(1000).as("chaos seed");
};

// What happened in one run of a Scenario. The arrays are indexed by side.
struct History {
  std::array<std::vector<std::string>, 2> sent;  // the messages that send() took
  std::array<std::vector<std::string>, 2> received;
  std::array<Error, 2> errors;  // given to on_close
  std::size_t refusals_before_any_ending = 0;
  bool was_aborted = false;
  bool fault_fired = false;
  std::vector<std::string> misuses;
};

History play(const Scenario& scenario) {
  History history;
  mock::TestFabric fabric({.chaos_seed = scenario.chaos_seed});
  std::array<Observer, 2> observers;
  const Host client(AsGiven{scenario.options_of(0)});
  const Host server(AsGiven{scenario.options_of(1)});
  const Listener listener = server.listen(observers[1]);
  const std::array sides{client.transport.connect(listener.address(), observers[0].handlers()),
                         observers[1].opened.take()};
  if (!scenario.fault.empty()) fabric.inject(scenario.fault);

  bool has_ending_begun = false;
  std::uint32_t text_seed = 0;
  for (const Step& step : scenario.steps) {
    const Connection& connection = sides[step.side];
    const std::string text = random_text(step.size, text_seed++);
    const std::error_code refusal = connection.send(text);
    if (!refusal) history.sent[step.side].push_back(text);
    if (refusal && !has_ending_begun) ++history.refusals_before_any_ending;
    if (step.ending == Step::Ending::close) connection.close();
    if (step.ending == Step::Ending::abort) connection.abort();
    has_ending_begun = has_ending_begun || step.ending != Step::Ending::none;
    history.was_aborted = history.was_aborted || step.ending == Step::Ending::abort;
  }
  sides[scenario.closing_side].close();

  for (const std::size_t side : {0U, 1U}) {
    history.errors[side] = observers[side].closed.take();
    while (!observers[side].messages.empty()) history.received[side].push_back(observers[side].next_text());
  }
  history.fault_fired = !scenario.fault.empty() && fabric.unfired_faults().empty();
  history.misuses = fabric.take_misuses();
  return history;
}

void check_promises(const History& history) {
  RC_ASSERT(history.misuses == std::vector<std::string>());
  if (!history.fault_fired) RC_ASSERT(history.refusals_before_any_ending == 0U);
  for (const std::size_t side : {0U, 1U}) {
    if (history.errors[side] && !history.fault_fired && !history.was_aborted) {
      RC_FAIL(std::string("with no fault or abort, the ") + kSideNames[side] + " got: " + history.errors[side].what());
    }
    const std::vector<std::string>& sent = history.sent[1 - side];
    const std::vector<std::string>& received = history.received[side];
    const bool received_a_prefix = std::ranges::mismatch(received, sent).in1 == received.end();
    RC_ASSERT(received_a_prefix);
    // A graceful close on either side promises delivery in both directions.
    if (!history.errors[0] || !history.errors[1]) RC_ASSERT(received.size() == sent.size());
  }
}

TEST(Property, WhatArrivesIsAPrefixOfWhatWasSentAndAllOfItUnlessAFaultOrAnAbortIntervenes) {
  constexpr Cases kCases{.usual = 50, .exhaustive = 750};
  int undisturbed_exchanges = 0;
  int failures_by_fault = 0;
  const int cases_passed = check_property(kCases, [&] {
    const Scenario scenario;
    const History history = play(scenario);
    check_promises(history);
    if (scenario.is_on_tcp || history.was_aborted) return;
    if (history.fault_fired && history.errors[0] && history.errors[1]) ++failures_by_fault;
    if (!history.fault_fired && !history.received[0].empty() && !history.received[1].empty()) ++undisturbed_exchanges;
  });

  // The property says little unless both outcomes occur on the device. RC_PARAMS may ask for too few cases for that.
  if (cases_passed < kCases.usual) return;
  EXPECT_GT(undisturbed_exchanges, 0);
  EXPECT_GT(failures_by_fault, 0);
}

}  // namespace
}  // namespace cqpoll::test
