#include "mock_verbs/fabric/verb.h"

#include <vector>

#include "mock_verbs/fabric/descriptor.h"
#include "mock_verbs/fabric/text.h"

namespace cqpoll::mock {

bool is_control_call(Verb verb) {
  const bool is_data_path = verb >= Verb::post_send && verb <= Verb::ack_async_event;
  return !is_data_path && verb != Verb::flush_jetty && verb != Verb::import_seg && verb != Verb::unimport_seg &&
         verb != Verb::cm_get_cm_event && verb != Verb::cm_ack_cm_event;
}

Verb parse_verb(std::string_view name) {
  const std::string wanted = lowered(name);
  std::vector<std::string> known;
  for (const Api api : {Api::verbs, Api::urma}) {
    for (std::size_t index = 0; index < kVerbNames.size(); ++index) {
      const std::string each = name_of(static_cast<Verb>(index), api);
      if (each.empty()) continue;
      if (each == wanted || each.substr(each.find('_') + 1) == wanted) return static_cast<Verb>(index);
      known.push_back(each);
    }
  }
  refuse(EINVAL, in_quotes(name) + " is not a verb; choose from " + listed(known));
}

}  // namespace cqpoll::mock
