#pragma once

#include <ostream>

#include "cqpoll/transport.h"
#include "tests/support/property.h"

namespace cqpoll::test {

// The options that decide how messages are cut into packets. No choice of them may change what arrives.
struct Tuning {
  TransportOptions options() const {
    return {.sq_size = sq_size,
            .rq_size = rq_size,
            .buffer_size = buffer_size,
            .max_sge = max_sge,
            .recv_zerocopy = !always_copies,
            .zerocopy_min_size = zerocopy_min_size};
  }

  friend std::ostream& operator<<(std::ostream& out, const Tuning& tuning) {
    return out << "sq_size=" << tuning.sq_size << " rq_size=" << tuning.rq_size << " buffer_size=" << tuning.buffer_size
               << " max_sge=" << tuning.max_sge << " recv_zerocopy=" << !tuning.always_copies
               << " zerocopy_min_size=" << tuning.zerocopy_min_size;
  }

  std::size_t sq_size = 0;
  std::size_t rq_size = 0;
  std::size_t buffer_size = 0;
  std::size_t max_sge = 0;
  bool always_copies = false;
  std::size_t zerocopy_min_size = 0;
};

inline rc::Gen<Tuning> any_tuning() {
  return rc::gen::construct<Tuning>(any_size(6, 1), any_size(6, 1), any_size(14, 128), any_below(5), true_once_in(4),
                                    any_size(10));
}

}  // namespace cqpoll::test
