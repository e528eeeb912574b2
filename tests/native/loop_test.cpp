// The progress loop with a minimal owner. Every nap and sleep lasts an hour or more, so a
// lost wake-up fails the test, and no timer can hide it.
#include "progress/loop.h"

#include <sys/wait.h>
#include <unistd.h>

#include "endpoint.h"

namespace shoal {
namespace {

using State = ProgressLoop::State;

constexpr Duration kTimeout = 30s;

bool eventually(const std::function<bool()>& condition) {
  for (const Time end = Clock::now() + kTimeout; !condition(); std::this_thread::sleep_for(50us)) {
    if (Clock::now() > end) return false;
  }
  return true;
}

// A message is "?N", which asks for an answer, or "!N", which sets the flag `done[N]`.
struct Node final : ProgressLoop::Owner {
  explicit Node(const char* kind, Duration spin = {})
      : endpoint(kind), loop(*this, {endpoint.link.get()}, {"test-loop", "node", spin, spin}) {}

  // The caller holds the lock.
  void post(const Node& to, char verb, size_t number) {
    const std::shared_ptr<Peer> peer = endpoint.link->add_peer(to.endpoint.address);
    endpoint.link->send_control(*peer, verb + std::to_string(number), Urgency::when_expected);
  }
  void send(const Node& to, char verb, size_t number) {
    loop.with_lock([&] { post(to, verb, number); });
  }
  bool wait(size_t number, Duration timeout = kTimeout) {
    return loop.with_lock([&] { return loop.drive(done[number], timeout); });
  }

  void on_event(Link& link, Event& event) override {
    if (event.kind == Event::Kind::lost) return;
    if (event.message[0] == '?')
      return link.send_control(*event.peer, "!" + event.message.substr(1), Urgency::when_expected);
    const size_t number = std::stoul(event.message.substr(1));
    handled_by = std::this_thread::get_id();
    done.at(number) = true;
  }
  void on_link_error(Link&, const std::exception&) override { ++errors; }
  bool advance() override {
    ++rounds;
    return is_napping = false;
  }
  bool before_unlock(State state) override {
    loop.flush();
    return state == State::asleep ||
           !naps;  // Without `naps`, the thread napped only to leave a driver alone.
  }
  bool should_nap(bool) override { return is_napping = naps.load(); }
  Duration nap_length() override { return 1h; }

  Endpoint endpoint;
  std::array<std::atomic<bool>, 2000> done{};
  std::atomic<int> errors = 0, rounds = 0;
  std::atomic<bool> naps = false, is_napping = false;
  std::thread::id handled_by;
  ProgressLoop loop;
};

class Loops : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    a.send(b, '?', 0);
    ASSERT_TRUE(a.wait(0));
  }
  Node a{GetParam()}, b{GetParam(), 20us};
};
INSTANTIATE_TEST_SUITE_P(, Loops, every_link_and({"reordering"}, Rdma::excluded), kNamedAfterLink);

TEST_P(Loops, TheBackgroundThreadsWorkWithoutCallers) {
  for (size_t number = 1; number < 200; ++number) {
    a.send(b, '?', number);
    ASSERT_TRUE(eventually([&] { return a.done[number].load(); })) << number;
  }
}

TEST_P(Loops, ADriverHandlesItsAnswerOnItsOwnThread) {
  ProgressLoop::Lock lock(a.loop);
  a.post(b, '?', 1);
  ASSERT_TRUE(a.loop.drive(a.done[1], kTimeout));
  EXPECT_EQ(a.handled_by, std::this_thread::get_id());
}

// The random pauses put the calls at every point of the other threads' way into and out of sleep.
TEST_P(Loops, NoWakeUpIsLostAmongDriversAndFollowers) {
  std::vector<std::jthread> threads;
  for (size_t thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&, thread] {
      Node &self = thread % 2 ? a : b, &other = thread % 2 ? b : a;
      std::minstd_rand random(thread + 1);
      for (size_t number = 1 + thread; number < self.done.size(); number += 6) {
        self.send(other, '?', number);
        if (random() % 2) std::this_thread::sleep_for(1us * (random() % 200));
        const Time start = Clock::now();
        // A follower that missed its wake-up would still see the flag at its timeout.
        ASSERT_TRUE(self.wait(number) && Clock::now() - start < kTimeout) << number;
      }
    });
  }
}

TEST_P(Loops, ACallerWakesASleepingDriverAndItsFollower) {
  const auto waiter = [&](size_t number) {
    const Time start = Clock::now();
    EXPECT_TRUE(a.wait(number) && Clock::now() - start < kTimeout);
  };
  for (size_t first : {1, 4}) {
    std::jthread one(waiter, first == 1 ? 1 : 3);
    std::this_thread::sleep_for(20ms);
    std::jthread two(waiter, first == 1 ? 2 : 4);
    std::this_thread::sleep_for(20ms);
    // In the first turn the driver ends first, and in the second the follower does.
    a.loop.with_lock([&] { a.done[first] = true; });
    (first == 1 ? one : two).join();
    b.send(a, '!', first == 1 ? 2 : 3);
  }
}

TEST_P(Loops, AWaitEndsAtItsTimeout) {
  EXPECT_FALSE(a.wait(1, 0s));
  std::jthread other([&] { EXPECT_FALSE(a.wait(1, 50ms)); });
  EXPECT_FALSE(a.wait(1, 20ms));
}

TEST_P(Loops, ANapIgnoresTheLinksUntilItIsEnded) {
  a.naps = true;
  a.loop.with_lock([] {});
  ASSERT_TRUE(eventually([&] { return a.is_napping.load(); }));
  std::this_thread::sleep_for(50ms);  // A doorbell that was still rung ends the first nap.
  b.send(a, '!', 1);
  std::this_thread::sleep_for(50ms);
  EXPECT_FALSE(a.done[1]);
  a.naps = false;
  a.loop.end_nap();
  EXPECT_TRUE(eventually([&] { return a.done[1].load(); }));
}

TEST_P(Loops, AnIdleLoopStopsPolling) {
  EXPECT_TRUE(eventually([&] {
    const int before = b.rounds;
    std::this_thread::sleep_for(100ms);
    return b.rounds == before;
  }));
}

TEST_P(Loops, AnErrorGoesToTheOwnerAndLosesNoOtherMessage) {
  a.loop.with_lock([&] { a.post(b, '!', b.done.size()), a.post(b, '!', 1); });
  ASSERT_TRUE(b.wait(1));
  EXPECT_EQ(b.errors, 1);
}

TEST_P(Loops, StoppingSendsWhatIsLeft) {
  Node late(GetParam());
  late.send(b, '!', 1);  // It has not connected yet.
  late.loop.stop(kTimeout);
  EXPECT_FALSE(late.loop.inspect([&] { return late.loop.has_unsent(); }));
  EXPECT_TRUE(b.wait(1));
}

TEST(Loop, AForkedChildGetsAnErrorInsteadOfWaitingForTheLock) {
  Node node("shm");
  // A thread that is starting may hold a lock of ASan's allocator, which the child would wait for.
  ASSERT_TRUE(eventually([&] { return node.rounds > 0; }));
  const pid_t child = node.loop.with_lock([&] {
    if (const pid_t pid = fork()) return pid;
    alarm(30);
    node.loop.stop();
    try {
      node.wait(0);
    } catch (const Error& error) {
      _exit(std::string_view(error.what()).starts_with("this node belongs to the parent process") ? 0 : 1);
    }
    _exit(2);
  });
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace shoal
