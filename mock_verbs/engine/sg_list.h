#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "mock_verbs/fabric/machine.h"

namespace cqpoll::mock {

// The scatter/gather list of a work request's local side, as addresses in this process.
class SgList {  // NOLINT(cppcoreguidelines-pro-type-member-init): only the first count_ pieces are ever read
 public:
  void add(void* address, std::size_t length) {
    pieces_[count_++] = {address, length};
    size_ += length;
  }

  std::size_t size() const { return size_; }
  std::span<const iovec> pieces() const { return {pieces_.data(), count_}; }

  SgList slice(std::size_t offset, std::size_t length) const {
    SgList part;
    for (const iovec& piece : pieces()) {
      const std::size_t skipped = std::min(offset, piece.iov_len);
      const std::size_t taken = std::min(length - part.size(), piece.iov_len - skipped);
      offset -= skipped;
      if (taken != 0) part.add(static_cast<std::byte*>(piece.iov_base) + skipped, taken);
    }
    return part;
  }

  // The two copies use memmove, because a queue pair may be connected to itself and name the same buffer on both sides.
  void copy_to(void* destination) const {
    auto* next = static_cast<std::byte*>(destination);
    for (const iovec& piece : pieces()) {
      std::memmove(next, piece.iov_base, piece.iov_len);
      next += piece.iov_len;
    }
  }
  void fill_from(const void* source) const {
    const auto* next = static_cast<const std::byte*>(source);
    for (const iovec& piece : pieces()) {
      std::memmove(piece.iov_base, next, piece.iov_len);
      next += piece.iov_len;
    }
  }

 private:
  std::size_t count_ = 0;
  std::size_t size_ = 0;
  std::array<iovec, kMaxSge> pieces_;
};

}  // namespace cqpoll::mock
