#pragma once

// Each takes the arguments from its own name on, and returns the exit status or throws an error of one line.
namespace cqpoll::tool {

inline constexpr const char* kVersionLine = "cqpoll " CQPOLL_VERSION "\n";
inline constexpr int kFailed = 1;
inline constexpr int kMisused = 2;

int run_doctor(int argc, char** argv);
int run_mock(int argc, char** argv);
int run_perf(int argc, char** argv);

}  // namespace cqpoll::tool
