#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <string>

namespace cqpoll::test {

// Text in page-aligned memory. URMA registers only memory that starts at a page boundary.
class PagedText {
 public:
  static constexpr std::size_t kPage = 4096;

  explicit PagedText(std::string_view content)
      : size_(content.size()), data_(static_cast<char*>(std::aligned_alloc(kPage, (size_ / kPage + 1) * kPage))) {
    content.copy(data(), size_);
  }

  char* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  char& operator[](std::size_t index) const { return data()[index]; }
  std::span<std::byte> bytes() const { return std::as_writable_bytes(std::span(data(), size_)); }
  std::string text() const { return {data(), size_}; }

 private:
  struct Free {
    void operator()(char* data) const { std::free(data); }
  };

  std::size_t size_;
  std::unique_ptr<char, Free> data_;
};

}  // namespace cqpoll::test
