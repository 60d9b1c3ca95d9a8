#pragma once

#include <cstdio>
#include <memory>
#include <vector>

#include "cqpoll/transport.h"
#include "tools/cqpoll/perf/job_thread.h"
#include "tools/cqpoll/perf/whole_pages.h"
#include "tools/cqpoll/perf/workload.h"

namespace cqpoll::tool {

// The server's memory for one client's batches. Exposing, checking and freeing it are slow, and are left to `jobs`.
// The connection's poller calls it.
class BatchTarget {
 public:
  // Sends the key to the client. `jobs` must outlive this object.
  BatchTarget(const BatchWorkload& workload, const Connection& client, const Transport& transport, JobThread& jobs)
      : workload_(workload), jobs_(jobs), numbers_(workload.depth) {
    jobs.add([workload, client, transport, pages = pages_] {
      try {
        pages->memory = WholePages(workload.depth * workload.slot_bytes());
        for (std::size_t page = 0;
             workload.workload.verify != 0 && page < std::size_t{workload.depth} * workload.pieces; ++page) {
          fill_page(pages->at(page, workload), 0, static_cast<std::uint32_t>(page % workload.pieces));
        }
        pages->exposure = transport.expose(pages->memory.bytes(), Access::read_write);
        client.send(pages->exposure.key());
      } catch (const std::exception& error) {
        std::fprintf(stderr, "cqpoll perf: cannot expose the memory for %s: %s\n", client.peer_address().c_str(),
                     error.what());
        client.abort();
      }
    });
  }
  BatchTarget(const BatchTarget&) = delete;
  ~BatchTarget() {
    jobs_.add([pages = std::move(pages_)] {});
  }

  void on_notice(const Connection& client, const Message& message) {
    const auto notice = value_of<BatchWorkload::Notice>(message);
    if (!notice || notice->slot >= numbers_.size() || notice->number != ++numbers_[notice->slot]) return client.abort();
    if (workload_.workload.verify == 0) {
      client.send(message_of(*notice));
      return;
    }
    jobs_.add([workload = workload_, client, reply = *notice, pages = pages_]() mutable {
      for (std::uint32_t index = 0; index < workload.pieces && !pages->memory.bytes().empty(); ++index) {
        const std::size_t page = std::size_t{reply.slot} * workload.pieces + index;
        reply.wrong_pages += is_right_page(pages->at(page, workload), reply.number, index) ? 0 : 1;
      }
      client.send(message_of(reply));
    });
  }

 private:
  struct ExposedPages {
    std::span<std::byte> at(std::size_t page, const BatchWorkload& of) const {
      return memory.bytes().subspan(page * of.workload.size, of.workload.size);
    }

    WholePages memory;
    Exposure exposure;
  };

  const BatchWorkload workload_;
  JobThread& jobs_;
  std::vector<std::uint64_t> numbers_;  // of each slot's latest batch
  std::shared_ptr<ExposedPages> pages_ = std::make_shared<ExposedPages>();
};

}  // namespace cqpoll::tool
