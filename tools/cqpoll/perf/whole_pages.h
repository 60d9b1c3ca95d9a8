#pragma once

#include <unistd.h>

#include <memory>
#include <span>
#include <vector>

namespace cqpoll::tool {

// At least that many bytes, in whole pages of memory. URMA exposes nothing else to its devices.
class WholePages {
 public:
  WholePages() = default;
  explicit WholePages(std::size_t size) {
    const auto page = static_cast<std::size_t>(::getpagesize());
    size = (size + page - 1) / page * page;
    storage_.resize(size + page);
    void* start = storage_.data();
    std::size_t space = storage_.size();
    bytes_ = {static_cast<std::byte*>(std::align(page, size, start, space)), size};
  }
  WholePages(WholePages&&) = default;
  WholePages& operator=(WholePages&&) = default;

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::vector<std::byte> storage_;
  std::span<std::byte> bytes_;
};

}  // namespace cqpoll::tool
