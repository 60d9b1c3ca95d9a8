// Makes, uses and destroys objects in a random order on several threads, under traffic, and exits at a random point.
//
//   random_exit SEED     exits with SEED % 100
#include <mutex>
#include <random>
#include <thread>

#include "cqpoll/scope.h"
#include "cqpoll/transport.h"
#include "tests/runtime/counting_source.h"
#include "tests/support/paged_text.h"

namespace cqpoll::test {
namespace {

int status = 0;

// Objects of one kind that any thread may take, copy or replace. None is destroyed under the lock.
template <class T>
class Shelf {
 public:
  std::shared_ptr<T> get(std::size_t draw) {
    const std::lock_guard lock(mutex_);
    return places_[draw % places_.size()];
  }
  void put(std::size_t draw, std::shared_ptr<T> object) {
    const std::lock_guard lock(mutex_);
    places_[draw % places_.size()].swap(object);
  }

 private:
  std::mutex mutex_;
  std::array<std::shared_ptr<T>, 2> places_;
};

struct World {
  Shelf<Runtime> runtimes;
  Shelf<Transport> transports;
  Shelf<Listener> listeners;
  Shelf<Connection> connections;
  Shelf<Message> messages;
  Shelf<Registration> registrations;
  Shelf<ResourceScope> scopes;
  std::atomic<int> steps_left{0};
  std::atomic<bool> handler_may_exit{false};
};

// Never destroyed, as threads use it until the process is gone.
World& world() {
  static auto* const instance = new World;
  return *instance;
}

// The owners that die during exit(): a static made before the exit handler, one made after it, and thread_locals.
Shelf<void>& shelf_that_is_emptied_at_exit(bool early) {
  struct Emptier {
    ~Emptier() {
      for (const std::size_t place : {0U, 1U}) shelf->put(place, nullptr);
    }
    Shelf<void>* shelf;
  };
  static auto* const shelves = new std::array<Shelf<void>, 2>;
  if (early) {
    static const Emptier before{&(*shelves)[0]};
  } else {
    static const Emptier after{&(*shelves)[1]};
  }
  return (*shelves)[early ? 0 : 1];
}

void bounce(Connection& peer, Message message) {
  if (world().handler_may_exit.exchange(false)) std::exit(status);
  if (message.size() % 7 == 0) world().messages.put(message.size(), std::make_shared<Message>(message.share()));
  peer.send(std::move(message));
}

class Actor {
 public:
  explicit Actor(std::uint32_t seed) : random_(seed) {}

  void set_up() {
    for (place_ = 0; place_ < 2; ++place_) {
      for (const auto make : kMakers) (this->*make)();
    }
  }

  // Returns true for the step that was the last of all.
  bool step() {
    place_ = random_();
    try {
      const auto act = [this] {
        random_() % 2 == 0 ? (this->*kMakers[random_() % kMakers.size()])() : use_or_destroy();
      };
      const auto scope = world().scopes.get(random_());
      scope&& random_() % 3 == 0 ? scope->run(act) : act();
    } catch (const Error&) {  // what it needed has stopped or gone
    }
    return world().steps_left.fetch_sub(1) == 1;
  }

  void leave() {
    const auto runtime = world().runtimes.get(random_());
    const auto exit_now = [] { std::exit(status); };
    if (random_() % 2 == 0 || !runtime) return exit_now();
    if (random_() % 2 == 0) {
      if (runtime->group().pollers()[0].post(exit_now)) exit_now();
      return;
    }
    world().handler_may_exit = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    if (world().handler_may_exit.exchange(false)) exit_now();  // no traffic was left
  }

 private:
  template <class T>
  void keep(Shelf<T>& shelf, std::shared_ptr<T> object) {
    thread_local std::shared_ptr<void> own;
    const auto owner = random_() % 8;
    if (owner == 0) own = object;
    if (owner == 1 || owner == 2) shelf_that_is_emptied_at_exit(owner == 1).put(random_(), object);
    shelf.put(place_, std::move(object));
  }

  void make_runtime() {
    PollerGroupOptions group{.pollers = 1 + random_() % 2, .yield = true, .pin = false};
    group.poller = {.use_polling = random_() % 3 == 0, .stuck_timeout = std::chrono::minutes(10)};  // so a wait shows
    group.spin_for = std::chrono::microseconds(random_() % 2 * 50);
    keep(world().runtimes, std::make_shared<Runtime>(RuntimeOptions{{group}}));
  }
  void make_transport() {
    const TransportOptions options{.device = random_() % 2 == 0 ? "all" : "",
                                   .rq_size = 8,
                                   .buffer_size = 1024,
                                   .peer_timeout = std::chrono::milliseconds(200)};
    if (const auto runtime = world().runtimes.get(place_))
      keep(world().transports, std::make_shared<Transport>(*runtime, options));
  }
  void make_listener() {
    const auto transport = world().transports.get(place_);
    if (transport) keep(world().listeners, std::make_shared<Listener>(transport->listen("127.0.0.1:0", bounce)));
  }
  void make_connection() {
    const auto transport = world().transports.get(place_);
    const auto listener = world().listeners.get(0);
    if (!transport || !listener) return;
    const Handlers handlers{.on_message = bounce};
    const bool waits = world().steps_left > 0 && random_() % 2 == 0;
    auto connection = std::make_shared<Connection>(waits ? transport->connect(listener->address(), handlers)
                                                         : transport->start_connect(listener->address(), handlers));
    connection->send(std::string(random_() % 5000, 'x'));
    keep(world().connections, std::move(connection));
  }
  void make_registration() {
    const auto runtime = world().runtimes.get(place_);
    if (!runtime) return;
    auto registration = runtime->group().pollers()[0].add(std::make_shared<CountingSource>());
    keep(world().registrations, std::make_shared<Registration>(std::move(registration)));
  }
  void make_scope() { keep(world().scopes, std::make_shared<ResourceScope>()); }

  // The connection's ends may belong to other transports by now, and the batch is then emulated or denied.
  void start_batch(const Connection& connection) const {
    struct Pages {
      PagedText near{std::string(16 * PagedText::kPage, 'n')};
      PagedText far{near.text()};
      Exposure exposure;
    };
    const auto client = world().transports.get(place_);
    const auto server = world().transports.get(0);
    if (!client || !server) return;
    const auto pages = std::make_shared<Pages>();
    pages->exposure = server->expose(pages->far.bytes(), Access::read_write);
    Batch batch{.notice = Message("landed"), .notice_stream = 1, .timeout = std::chrono::milliseconds(place_ % 50)};
    batch.pieces.add({0, 0, pages->near.size()});
    connection.write_batch(pages->exposure.key(), client->register_memory(pages->near.bytes(), [pages] {}),
                           std::move(batch), [](const Error&) {});
  }

  void use_or_destroy() {
    World& all = world();
    const auto connection = all.connections.get(place_);
    const auto runtime = all.runtimes.get(place_);
    const auto message = all.messages.get(place_);
    switch (random_() % 24) {
      case 0: return all.runtimes.put(place_, nullptr);
      case 1: return all.transports.put(place_, nullptr);
      case 2: return all.listeners.put(place_, nullptr);
      case 3: return all.connections.put(place_, nullptr);
      case 4: return all.messages.put(place_, nullptr);
      case 5: return all.registrations.put(place_, nullptr);
      case 6: return all.scopes.put(place_, nullptr);
      case 7: return runtime ? static_cast<void>(runtime->stop()) : void();
      case 8: return runtime ? runtime->start() : void();
      case 9: return connection ? connection->close() : void();
      case 10: return connection ? connection->abort() : void();
      case 11:
        if (runtime) runtime->group().pollers()[0].post([place = place_] { world().connections.put(place, nullptr); });
        return;
      case 12:
      case 13: return connection ? start_batch(*connection) : void();
      default:
        if (connection) connection->send(message ? message->share() : Message(std::string(random_() % 5000, 'y')));
        std::this_thread::yield();
    }
  }

  static constexpr std::array kMakers{&Actor::make_runtime,    &Actor::make_transport,    &Actor::make_listener,
                                      &Actor::make_connection, &Actor::make_registration, &Actor::make_scope};
  std::mt19937 random_;
  std::size_t place_ = 0;
};

}  // namespace
}  // namespace cqpoll::test

int main(int /*argc*/, char** argv) try {
  using namespace cqpoll::test;
  const auto seed = static_cast<std::uint32_t>(std::stoul(argv[1]));
  status = static_cast<int>(seed % 100);
  shelf_that_is_emptied_at_exit(true);
  Actor own(seed);
  own.set_up();
  world().steps_left = 1 + static_cast<int>(std::mt19937(seed)() % 60);

  // They go on for a while after the exit has begun.
  for (std::uint32_t helper = 1; helper <= 2; ++helper) {
    std::thread([actor = Actor(seed + helper * 1'000'003)]() mutable {
      while (world().steps_left > -40) {
        if (actor.step()) actor.leave();
      }
    }).detach();
  }
  while (world().steps_left > 0) {
    if (!own.step()) continue;
    if (seed % 2 == 0) return status;
    own.leave();
  }
  for (;;) ::pause();
} catch (const std::exception& error) {
  std::fprintf(stderr, "random_exit: %s\n", error.what());
  return 101;
}
