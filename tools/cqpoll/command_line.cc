#include "tools/cqpoll/command_line.h"

#include <gflags/gflags.h>
#include <glog/logging.h>

#include <algorithm>
#include <charconv>
#include <iostream>
#include <numeric>
#include <optional>

#include "cqpoll/error.h"
#include "runtime/log.h"
#include "tools/cqpoll/commands.h"
#include "tools/cqpoll/flag_file.h"
#include "tools/cqpoll/gflags_reading.h"

DEFINE_bool(json, false, "Print one JSON object in place of the text");

namespace cqpoll::tool {
namespace {

using detail::in_quotes;

[[noreturn]] void misused(const std::string& problem) { throw Error(Errc::invalid_option, problem); }

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter != to[i - 1] ? 1 : 0);
      diagonal = std::exchange(row[i], std::min({row[i] + 1, row[i - 1] + 1, replaced}));
    }
  }
  return row.back();
}

class Parser {
 public:
  Parser(std::string command, const Usage& usage)
      : command_(std::move(command)), names_(usage.flags), misreadings_(usage.misreadings) {
    std::vector<gflags::CommandLineFlagInfo> all;
    gflags::GetAllFlags(&all);
    for (const auto& flag : all) {
      if (flag.name.starts_with("urma_")) names_.push_back(flag.name);
    }
    names_.insert(names_.end(), {"v", "flagfile"});
  }

  // `next` is the following word, if there is one. Returns whether that was taken as the value.
  bool take(std::string_view word, const char* next, int depth = 0) {
    if (!word.starts_with('-')) misused(in_quotes(word) + " is not an option; write options as --name=value");
    word.remove_prefix(word.starts_with("--") ? 2 : 1);
    const std::size_t end = word.find_first_of("= \t");
    std::string name(word.substr(0, end));
    std::ranges::replace(name, '-', '_');
    std::optional<std::string_view> value;
    if (end != std::string_view::npos) value = trimmed(word.substr(end));
    if (value && value->starts_with('=')) value = trimmed(value->substr(1));

    if (!value && name.starts_with("no") && is_switch(name.substr(2))) {
      set(name.substr(2), "false", depth);
      return false;
    }
    const bool is_ours = name.find("urma") != std::string::npos || name == "flagfile" || name == "v" || name == "json";
    if (depth > 0 && misreadings_ != nullptr && !is_ours) return false;  // a service may have its own --peer
    if (std::ranges::count(names_, name) == 0) {
      misused(in_quotes("--" + name) + " is not an option" + suggestion(name, names_, "--") + " (see `cqpoll " +
              command_ + " --help`)");
    }
    const bool takes_next = !value && !is_switch(name);
    if (takes_next && next == nullptr) misused("--" + name + " needs a value");
    set(name, takes_next ? next : std::string(value.value_or("true")), depth);
    return takes_next;
  }

  void print_flags() const {
    for (const std::string& name : names_) {
      const auto flag = gflags::GetCommandLineFlagInfoOrDie(name.c_str());
      const std::string_view meaning = name == "v"          ? "1 also logs each connection's opening and end"
                                       : name == "flagfile" ? "Read more options from this file, one on each line"
                                                            : std::string_view(flag.description);
      std::cout << "  --" << name << '=' << flag.default_value << "\n      " << meaning << '\n';
    }
  }

 private:
  bool is_switch(const std::string& name) const {
    return std::ranges::count(names_, name) != 0 && gflags::GetCommandLineFlagInfoOrDie(name.c_str()).type == "bool";
  }

  void set(const std::string& name, std::string value, int depth) {
    if (name == "flagfile") return take_file(value, depth + 1);
    const std::string type = gflags::GetCommandLineFlagInfoOrDie(name.c_str()).type;
    if (type == "int64" && (name.ends_with("_size") || name.ends_with("_bytes")))
      value = std::to_string(parse_size(name, value));
    if (!gflags::SetCommandLineOption(name.c_str(), value.c_str()).empty()) return;
    misused("--" + name + " must be " +
            (type == "bool"     ? "true or false"
             : type == "double" ? "a number"
                                : "a whole number") +
            ", not " + in_quotes(value));
  }

  void take_file(const std::string& path, int depth) {
    if (misreadings_ == nullptr || depth > 1) return take_lines(path, depth);
    for (const std::string& line : compare_with_gflags(path, [&] { take_lines(path, depth); })) {
      misreadings_->push_back("in the flag file " + in_quotes(path) + ", " + line);
    }
  }

  void take_lines(const std::string& path, int depth) {
    constexpr int kDeepest = 8;
    if (depth > kDeepest) misused("flag files are nested more than 8 deep; does one name itself?");
    for (const FlagLine& line : read_flag_file(path)) {
      try {
        take(line.text, nullptr, depth);
      } catch (const Error& error) {
        misused(in_quotes(path) + ", line " + std::to_string(line.number) + ": " + error.what());
      }
    }
  }

  const std::string command_;
  std::vector<std::string> names_;
  std::vector<std::string>* const misreadings_;
};

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string suggestion(std::string_view typed, const std::vector<std::string>& known, std::string_view prefix) {
  const auto distance = [&](const std::string& name) {
    return name.ends_with(std::string("_").append(typed)) ? 1 : edit_distance(typed, name);
  };
  const auto closest = std::ranges::min_element(known, {}, distance);
  const bool is_close = distance(*closest) <= std::min<std::size_t>(2, closest->size() / 2);
  return is_close ? "; did you mean " + std::string(prefix) + *closest + "?" : "";
}

std::int64_t parse_size(std::string_view flag, std::string_view text) {
  text = trimmed(text);
  std::int64_t count = 0;
  const auto [rest, error] = std::from_chars(text.begin(), text.end(), count);
  std::string unit(trimmed({rest, text.end()}));
  std::ranges::transform(unit, unit.begin(), [](unsigned char letter) { return std::toupper(letter); });
  const std::size_t power = unit.empty() ? 0 : std::string_view("BKMGT").find(unit[0]);
  const bool is_unit =
      power <= 4 && (unit.size() <= 1 || (power != 0 && (unit.substr(1) == "B" || unit.substr(1) == "IB")));
  if (error != std::errc() || count < 0 || !is_unit || count > INT64_MAX >> 10 * power)
    misused("--" + std::string(flag) + " must be a whole number, such as 64 or 4K, not " + in_quotes(text));
  return count << 10 * power;
}

bool parse_command_line(int argc, char** argv, const Usage& usage) {
  Parser parser(argv[0], usage);
  for (int index = 1; index < argc; ++index) {
    const std::string_view word = argv[index];
    if (word == "--version") {
      std::cout << kVersionLine;
      return false;
    }
    if (word == "--help" || word == "-help" || word == "-h") {
      std::cout << usage.text << '\n';
      parser.print_flags();
      return false;
    }
    if (parser.take(word, argv[index + 1])) ++index;
  }
  FLAGS_logtostderr = true;
  google::InitGoogleLogging("cqpoll");
  return true;
}

}  // namespace cqpoll::tool
