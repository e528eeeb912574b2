// A single copy touches the other process's memory, which must end with a cancel, even if that process is
// stopped.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "endpoint.h"

namespace shoal {
namespace {

constexpr size_t kSize = 8 * MiB;
constexpr uint64_t kRounds = 20;

// Sends a message on each channel in turn. With nothing else to do, it writes into the receiver's memory.
[[noreturn]] void send_all(const Address& to) {
  alarm(60);
  Endpoint own("shm_single");
  const auto peer = own.link->add_peer(to);
  own.link->send_control(*peer, "hello", Urgency::wake);
  Data data(kSize, std::byte{1});
  std::vector<Event> events;
  for (uint64_t round = 1;; ++round) {
    Transfer out;
    out.use(Bytes(data));
    own.link->send(own.link->open(*peer, round), out);
    while (out.status == Status::pending) own.link->poll(events), own.link->flush();
    if (out.status != Status::done) _exit(0);
  }
}

TEST(SingleCopy, AStoppedSenderNeitherDelaysACancelNorWritesAfterIt) {
  Endpoint own("shm_single");
  const pid_t child = fork();
  if (child == 0) send_all(own.address);
  const std::shared_ptr<void> reaper(nullptr,
                                     [child](void*) { kill(child, SIGKILL), waitpid(child, nullptr, 0); });
  std::vector<Event> events;
  const auto run_until = [&](auto condition) {
    const Time end = Clock::now() + 20s;
    while (!condition() && Clock::now() < end) own.link->poll(events), own.link->flush();
    return condition();
  };
  ASSERT_TRUE(run_until([&] { return !events.empty(); }));
  const std::shared_ptr<Peer> peer = events[0].peer;
  std::minstd_rand random(1);
  Data cancelled(kSize), next(kSize);
  for (uint64_t round = 0; round < kRounds; ++round) {
    Transfer in;
    in.use(Bytes(cancelled));
    own.link->receive(own.link->open(*peer, 2 * round + 1), in);
    ASSERT_TRUE(run_until([&, least = random() % (kSize / 4)] { return in.size > least; }));
    kill(child, SIGSTOP);
    own.link->cancel(in);
    std::ranges::fill(cancelled, std::byte{0});
    kill(child, SIGCONT);
    in.use(Bytes(next));
    own.link->receive(own.link->open(*peer, 2 * round + 2), in);
    ASSERT_TRUE(run_until([&] { return in.status == Status::done; }));
    ASSERT_TRUE(cancelled == Data(kSize)) << round;
  }
  EXPECT_TRUE(next == Data(kSize, std::byte{1}));
}

}  // namespace
}  // namespace shoal
