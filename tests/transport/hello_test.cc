// This release has no feature bit of its own, so only the hello's codec can show that a mask survives the wire.
#include "transport/wire/hello.h"

#include <gtest/gtest.h>

namespace cqpoll::test {
namespace {

using namespace std::string_literals;

detail::Hello decode(std::string_view bytes) {
  detail::HelloReader reader({});
  const std::size_t preamble = reader.bytes_wanted();
  reader.feed(bytes.substr(0, preamble));
  return reader.feed(bytes.substr(preamble)).value();
}

TEST(HelloCodec, FeatureMaskIsFieldSevenAndIsLeftOutWhenEmpty) {
  detail::Hello hello{.window = 8, .buffer_size = 1024};
  const std::string without = encode(hello);
  EXPECT_EQ(decode(without).features, 0U);

  hello.features = 0x8000'0000'0000'0201;
  const std::string with = encode(hello);
  EXPECT_EQ(with.substr(without.size()), "\x07\x00\x08\x00\x01\x02\x00\x00\x00\x00\x00\x80"s);
  EXPECT_EQ(decode(with).features, hello.features);
}

}  // namespace
}  // namespace cqpoll::test
