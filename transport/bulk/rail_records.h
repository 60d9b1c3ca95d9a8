#pragma once

#include <algorithm>
#include <atomic>
#include <forward_list>
#include <string>
#include <vector>

#include "cqpoll/connection.h"
#include "runtime/counter.h"
#include "transport/wire/rail_note.h"

namespace cqpoll::detail {

// A rail is a pair of NICs.
struct Rail {
  NicNumber own = kMaxNics;
  NicNumber peer = kMaxNics;

  bool operator==(const Rail&) const = default;
};

// What a connection tells about its rails. Its poller writes the records, and any thread may read them without a lock.
class RailRecords {
 public:
  struct Record {
    Rail rail;
    std::string device;
    std::string peer_device;
    const Record* earlier = nullptr;
    std::atomic<int> lanes_up{0};
    Counter bytes{};
  };

  std::vector<RailStats> stats() const {
    std::vector<RailStats> all;
    for (const Record* each = latest_.load(); each != nullptr; each = each->earlier) {
      all.insert(all.begin(), {each->device, each->peer_device, each->lanes_up.load() != 0, each->bytes.get()});
    }
    return all;
  }

  // Only for the poller. Makes the record if there is none, and throws std::bad_alloc.
  Record& record_of(Rail rail, const std::string& device, const std::string& peer_device) {
    const auto found = std::ranges::find(records_, rail, &Record::rail);
    if (found != records_.end()) return *found;
    std::forward_list<Record> added(1);
    Record& record = added.front();
    record.rail = rail;
    record.device = device;
    record.peer_device = peer_device;
    record.earlier = latest_.load();
    records_.splice_after(records_.before_begin(), added);
    latest_.store(&record);
    return record;
  }

  Counter rail_failures;
  Counter message_failovers;

 private:
  std::forward_list<Record> records_;
  std::atomic<const Record*> latest_{nullptr};
};

}  // namespace cqpoll::detail
