// Properties that hold on any device. Those that need the mock's faults are in fault_property_test.cc.
#include "tests/support/property.h"

#include <array>
#include <optional>

#include "tests/transport/peers.h"
#include "tests/transport/tuning.h"

namespace cqpoll::test {
namespace {

// One change to one of several messages.
struct Edit {
  static constexpr std::size_t kMessages = 4;
  enum class Kind { append_text, append_message, share };

  friend std::ostream& operator<<(std::ostream& out, const Edit& edit) {
    out << 'm' << edit.to;
    if (edit.kind == Kind::append_text) return out << " += " << edit.text_size << " bytes";
    return out << (edit.kind == Kind::share ? " = m" : " += m") << edit.from;
  }

  Kind kind = Kind::append_text;
  std::size_t to = 0;
  std::size_t from = 0;
  std::size_t text_size = 0;
};

rc::Gen<Edit> any_edit() {
  const auto kind = rc::gen::map(any_below(4), [](std::size_t draw) {
    return std::array{Edit::Kind::append_text, Edit::Kind::append_text, Edit::Kind::append_message,
                      Edit::Kind::share}[draw];
  });
  return rc::gen::construct<Edit>(kind, any_below(Edit::kMessages), any_below(Edit::kMessages), any_size(17));
}

TEST(Message, BehavesLikeAStringUnderRandomAppendsAndShares) {
  check_property({.usual = 40, .exhaustive = 1000}, [] {
    std::array<Message, Edit::kMessages> messages;
    std::array<std::string, Edit::kMessages> models;
    std::uint32_t text_seed = 0;
    for (const Edit& edit : *any_list(80, any_edit())) {
      if (edit.kind == Edit::Kind::share) {
        messages[edit.to] = messages[edit.from].share();
        models[edit.to] = models[edit.from];
      } else if (edit.kind == Edit::Kind::append_text) {
        const std::string text = random_text(edit.text_size, text_seed++);
        messages[edit.to].append(text);
        models[edit.to] += text;
      } else if (models[edit.from].size() < 200'000) {  // or the sizes could grow exponentially
        messages[edit.to].append(messages[edit.from]);
        models[edit.to] += std::string(models[edit.from]);
      }
    }
    for (std::size_t i = 0; i < messages.size(); ++i) {
      const bool matches_its_model = messages[i].to_string() == models[i];
      RC_ASSERT(matches_its_model);
    }
  });
}

TEST(Messages, RandomMessagesArriveAsSentUnderRandomOptions) {
  check_property({.usual = 16, .exhaustive = 300}, [] {
    const Tuning of_server = *any_tuning().as("server");
    const Tuning of_client = *any_tuning().as("client");
    const auto piece_sizes = *any_list(80, any_list(5, any_size(13))).as("the sizes of each message's pieces");

    Mailbox<std::optional<std::string>> echoes;  // an empty value means that the connection has ended
    const Host server(Waiting::adaptive, of_server.options());
    const Host client(Waiting::adaptive, of_client.options());
    const Listener listener = server.echo();
    const Connection connection = client.transport.connect(
        listener.address(), {.on_message = [&](Connection&, const Message& echo) { echoes.put(echo.to_string()); },
                             .on_close = [&](Connection&, const Error&) { echoes.put(std::nullopt); }});
    std::vector<std::string> sent;
    std::uint32_t text_seed = 0;
    for (const std::vector<std::size_t>& sizes : piece_sizes) {
      Message message;
      for (const std::size_t size : sizes) message.append(Message(random_text(size, text_seed++)));
      sent.push_back(message.to_string());
      const std::error_code refusal = connection.send(std::move(message));
      RC_ASSERT(!refusal);
    }
    for (const std::string& text : sent) {
      const std::optional<std::string> echo = echoes.take();
      if (!echo) RC_FAIL(std::string("the connection ended: ") + connection.stats().first_error.what());
      const bool came_back_unchanged = echo == text;
      RC_ASSERT(came_back_unchanged);
    }
  });
}

}  // namespace
}  // namespace cqpoll::test
