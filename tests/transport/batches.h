#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>

#include "tests/transport/peers.h"

namespace cqpoll::test {

// Memory at both ends of a connection, and a batch that moves every page to another place.
struct Scattered {
  Scattered(const Transport& near_transport, const Transport& far_transport, std::size_t pages,
            std::size_t size = PagedText::kPage)
      : page_size(size),
        near(random_text(rounded(pages * size), 1)),
        far(random_text(rounded(pages * size), 2)),
        in_a_row(pages),
        shuffled(pages),
        memory(near_transport.register_memory(near.bytes())),
        exposure(far_transport.expose(far.bytes(), Access::read_write)),
        key(exposure.key()) {
    std::iota(in_a_row.begin(), in_a_row.end(), 0);
    std::ranges::reverse_copy(in_a_row, shuffled.begin());
  }

  static std::size_t rounded(std::size_t size) { return (size / PagedText::kPage + 1) * PagedText::kPage; }

  Batch batch(std::optional<std::string> notice = {}) const {
    Batch made;
    made.pieces.add_pages({in_a_row, page_size}, {shuffled, page_size}, page_size);
    if (notice) made.notice = Message(*notice);
    return made;
  }
  std::error_code write(const Connection& connection, Batch&& given) {
    return connection.write_batch(key, memory, std::move(given), noted());
  }
  std::error_code read(const Connection& connection, Batch&& given) {
    return connection.read_batch(key, memory, std::move(given), noted());
  }
  Connection::Done noted() {
    return [this](const Error& error) { outcomes.put(error); };
  }
  testing::AssertionResult succeeds() {
    const Error error = outcomes.take();
    return testing::AssertionResult(!error) << error.what();
  }

  bool are_sides_equal() const {
    return std::ranges::all_of(in_a_row, [this](std::size_t page) {
      return std::memcmp(&near[page * page_size], &far[shuffled[page] * page_size], page_size) == 0;
    });
  }
  void change_near_side() const {
    for (std::size_t page = 0; page < in_a_row.size(); ++page) ++near[page * page_size];
  }

  const std::size_t page_size;
  const PagedText near;
  const PagedText far;
  std::vector<std::uint32_t> in_a_row;
  std::vector<std::uint32_t> shuffled;
  Mailbox<Error> outcomes;
  Memory memory;
  Exposure exposure;
  std::string key;
};

}  // namespace cqpoll::test
