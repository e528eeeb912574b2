// Whole agents, so that the sanitizers see their threads, and their handling of malformed messages.
#include "p2p/agent.h"

#include <unistd.h>

#include "endpoint.h"

// libfabric 1.17 takes a mutex that it has destroyed, as it closes an endpoint.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "mutex:libfabric.so\n";
}

namespace shoal::p2p {
namespace {

constexpr size_t kSize = 3 * MiB;

struct Side {
  Side(const std::string& kind, unsigned seed) : memory(random_bytes(kSize, seed)) {
    std::vector<Links> workers(kind.starts_with("fabric") ? 1 : 2);
    for (Links& links : workers) {
      Endpoint endpoint(kind == "single_copy" ? "shm" : kind);
      addresses.push_back(endpoint.address);
      link = endpoint.link->name;
      links.push_back(std::move(endpoint.link));
    }
    agent.emplace("side", std::move(workers), true);
    offer();
  }

  void offer() {
    region = agent->register_memory("memory", reinterpret_cast<uintptr_t>(memory.data()), kSize, kHost,
                                    Writers::peers);
  }

  std::shared_ptr<Remote> add(const Side& other, bool single_copy) {
    std::shared_ptr<Remote> remote(new Remote{"the other", link, other.addresses});
    if (single_copy) remote->memory = other.agent->cross_memory();
    agent->add_peer(remote);
    return remote;
  }

  std::shared_ptr<Region> view(const Side& other, const std::shared_ptr<Remote>& remote) {
    return std::shared_ptr<Region>(new Region{agent->id, remote, "memory", other.region->key,
                                              other.region->address, kSize, kHost, Writers::peers});
  }

  std::shared_ptr<Job> start(bool is_write, const std::shared_ptr<Region>& theirs, int64_t offset,
                             int64_t size) {
    auto job = agent->make_job(is_write, Blocks(region, {&offset, 1}, {&size, 1}),
                               Blocks(theirs, {&offset, 1}, {&size, 1}));
    agent->set_notification(*job, "moved");
    agent->start(job);
    return job;
  }

  // The error's text, or nothing.
  std::string finish(const std::shared_ptr<Job>& job) {
    if (!agent->wait(*job, 30s)) return "it hangs";
    return job->error() ? job->error()->what() : "";
  }

  Data memory;
  std::vector<Address> addresses;
  std::string link;
  std::optional<Agent> agent;
  std::shared_ptr<Region> region;
};

class Agents : public testing::TestWithParam<const char*> {
 protected:
  std::shared_ptr<Remote> meet() { return a.add(b, GetParam() == std::string("single_copy")); }
  Side a{GetParam(), 1}, b{GetParam(), 2};
};
INSTANTIATE_TEST_SUITE_P(, Agents, every_link_and({"single_copy", "fabric_basic"}), kNamedAfterLink);

TEST_P(Agents, ThreadsReadAndWriteSideBySide) {
  const auto theirs = a.view(b, meet());
  Data expected = a.memory;
  std::copy_n(b.memory.begin(), MiB, expected.begin());
  {
    std::vector<std::jthread> threads;
    for (size_t part = 0; part < 3; ++part) {
      threads.emplace_back([&, part] {
        for (size_t size : {size_t{1}, 20 * KiB, MiB})
          EXPECT_EQ(a.finish(a.start(part > 0, theirs, part * MiB, size)), "");
      });
    }
  }
  for (size_t count = 0; count < 9;) {
    const size_t more = b.agent->notifications(30s).size();
    ASSERT_GT(more, 0);
    count += more;
  }
  // A notification orders the other workers' writes through the links, which ThreadSanitizer cannot follow.
  b.agent->withdraw({b.region});
  ASSERT_TRUE(b.agent->release(*b.region, 30s));
  EXPECT_TRUE(a.memory == expected);
  EXPECT_TRUE(b.memory == expected);
}

TEST_P(Agents, EveryJobEndsWhateverIsCancelledRemovedOrWithdrawn) {
  std::minstd_rand random(3);
  for (int round = 0; round < (a.link == "fabric" ? 6 : 30); ++round) {
    const auto remote = meet();
    const auto theirs = a.view(b, remote);
    std::vector<std::shared_ptr<Job>> jobs;
    for (auto [offset, size] : {std::pair{0ul, 100ul}, {KiB, 100 * KiB}, {MiB, 2 * MiB}})
      jobs.push_back(a.start(false, theirs, offset, size));
    std::this_thread::sleep_for(1us * (random() % 2000));
    if (round % 3 == 0) a.agent->cancel(*jobs[random() % 3]);
    if (round % 3 == 1) a.agent->remove_peer(*remote);
    b.agent->withdraw({b.region});
    ASSERT_TRUE(b.agent->release(*b.region, 30s));
    for (const auto& job : jobs) ASSERT_NE(a.finish(job), "it hangs");
    b.offer();
    a.agent->remove_peer(*remote);
  }
  EXPECT_EQ(a.finish(a.start(false, a.view(b, meet()), 0, kSize)), "");
  EXPECT_TRUE(a.memory == b.memory);
}

TEST(AgentsOnTcp, MalformedMessagesHarmNeitherMemoryNorService) {
  Side a("tcp", 1), b("tcp", 2);
  const Data before = b.memory;
  const auto read_only = b.agent->register_memory("", b.region->address, kSize, kHost, Writers::owner);
  std::minstd_rand random(5);
  const uint64_t numbers[] = {
      0, 1, 100, 20 * KiB, MiB, kSize, ~uint64_t{0}, uint64_t{1} << 63, read_only->key};
  const auto any = [&] { return numbers[random() % std::size(numbers)]; };
  for (int round = 0; round < 150; ++round) {
    Endpoint outsider("tcp");
    const Connection connection{*outsider.link, outsider.link->add_peer(b.addresses[0])};
    for (int messages = 0; messages < 4; ++messages) {
      std::string message = make_message(
          {Kind(round % 2 ? random() % 3 : random() % 16), uint32_t(random() % 3), random() % 2});
      for (int ranges = random() % 4; ranges > 0; --ranges)
        put(message, Range{random() % 4 ? read_only->key : any(), any(), any()});
      connection.send(
          message.append(random() % 200, 'x').substr(0, random() % 8 ? message.npos : random() % 40));
    }
    connection.send(make_message({Kind::go}));
    std::vector<Event> events;
    for (const Time end = Clock::now() + 30s; !connection.peer->loss; sched_yield()) {
      ASSERT_LT(Clock::now(), end);
      outsider.link->poll(events);
      outsider.link->flush();
    }
  }
  b.agent->withdraw({read_only});
  EXPECT_TRUE(b.agent->release(*read_only, 30s));
  EXPECT_EQ(a.finish(a.start(false, a.view(b, a.add(b, false)), 0, kSize)), "");
  EXPECT_TRUE(a.memory == before);
}

}  // namespace
}  // namespace shoal::p2p
