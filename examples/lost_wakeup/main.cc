// Plain verbs, with a lost wake-up. docs/testing.md shows how to make it fail.
#include <iostream>

#include "loopback.h"
#include "wait.h"

int main() try {
  const Loopback loopback;
  loopback.post_write();
  ibv_wc completion{};
  if (!wait_with_bug(loopback.cq(), completion)) throw std::runtime_error("slept through the completion");
  std::cout << "completed\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
