// Whole engines, one per thread, so that the sanitizers see the collectives and the threading.
#include "engine/engine.h"

#include <sys/resource.h>

#include <barrier>
#include <numeric>

#include "base/shared_memory.h"
#include "collectives/rows.h"
#include "endpoint.h"

namespace shoal {
namespace {

using Values = std::vector<int32_t>;

Bytes bytes(Values& values) { return std::as_writable_bytes(std::span(values)); }

Values values_of(int rank, size_t count) {
  Values values(count);
  for (size_t index = 0; index < count; ++index) values[index] = mix(rank, index) % 1000;
  return values;
}

Values sum_of(int ranks, size_t count) {
  Values sum(count);
  for (int rank = 0; rank < ranks; ++rank)
    std::ranges::transform(sum, values_of(rank, count), sum.begin(), std::plus());
  return sum;
}

Array<Bytes> even_blocks(Values& values, int ranks) {
  Array<Bytes> blocks(ranks);
  const size_t size = values.size() / ranks * sizeof(int32_t);
  for (int rank = 0; rank < ranks; ++rank) blocks[rank] = clip(bytes(values), rank * size, size);
  return blocks;
}

struct Rank {
  Rank(const std::string& kind, int rank) : rank(rank), endpoint(kind), engine({endpoint.link.get()}) {
    engine.stop_spinning();
  }

  std::shared_ptr<Group> group(uint64_t id, Duration timeout = 60s) {
    auto made = engine.create_group(id, "test", rank, members, timeout);
    engine.with_lock([&] { made->use_threads(endpoint.threads); });
    EXPECT_EQ(run(*made, Call()), "");
    return made;
  }
  template <class Kind>
  std::shared_ptr<Kind> start(Group& group, std::shared_ptr<Kind> request) {
    engine.submit(group, request);
    return request;
  }
  // The error's text, or nothing.
  std::string finish(const Request& request) {
    while (!engine.wait(request, 100ms)) {
    }
    return request.error ? request.error->what() : "";
  }
  std::string run(Group& group, Call call) {
    return finish(*start(group, std::make_shared<Collective>(std::move(call))));
  }
  Call prepared(std::string_view operation, Call call, int root = -1) const {
    call.signature = {.operation = operation_named(operation), .dtype = Dtype::int32, .root = root};
    prepare(call, rank, members.size());
    return call;
  }
  Call sum(Values& values) const { return prepared("all_reduce", {.buffer = bytes(values)}); }

  const int rank;
  std::vector<Member> members;
  Endpoint endpoint;
  Engine engine;
};

class Engines : public testing::TestWithParam<const char*> {
 protected:
  // A rank's process "exits" when its body returns.
  void run_ranks(const std::vector<int>& hosts, const std::function<void(Rank&)>& body) {
    std::vector<std::unique_ptr<Rank>> ranks;
    for (size_t rank = 0; rank < hosts.size(); ++rank)
      ranks.push_back(std::make_unique<Rank>(GetParam(), rank));
    for (auto& own : ranks) {
      for (auto& other : ranks) {
        own->members.push_back(
            {own->endpoint.link.get(), other->endpoint.address, hosts[other->rank], other->rank, "here"});
      }
    }
    std::vector<std::jthread> threads;
    for (auto& own : ranks) threads.emplace_back([&] { body(*own), own.reset(); });
  }
};
// These tests make up to 70 ranks in one process, and libfabric takes large pools for each pair of them.
INSTANTIATE_TEST_SUITE_P(, Engines, every_link_and({"reordering"}, Rdma::excluded), kNamedAfterLink);

void check_collectives(Rank& me, Group& group, size_t block) {
  const int ranks = me.members.size(), root = block % ranks;
  const size_t count = block * ranks;
  const Values own = values_of(me.rank, count), sum = sum_of(ranks, count);
  auto block_of = [&](const Values& whole, int rank) {
    return Values(whole.begin() + rank * block, whole.begin() + (rank + 1) * block);
  };
  auto run = [&](std::string_view operation, Call call, int root = -1) {
    return me.run(group, me.prepared(operation, std::move(call), root));
  };

  Values data = own, part(block), whole(count);
  ASSERT_EQ(me.run(group, me.sum(data)), "");
  EXPECT_TRUE(data == sum);
  data = own;
  ASSERT_EQ(run("reduce", {.buffer = bytes(data)}, root), "");
  EXPECT_TRUE(data == (me.rank == root ? sum : own));
  ASSERT_EQ(run("broadcast", {.buffer = bytes(data)}, root), "");
  EXPECT_TRUE(data == sum);
  data = own;
  ASSERT_EQ(run("reduce_scatter", {.buffer = bytes(part), .inputs = even_blocks(data, ranks)}), "");
  EXPECT_TRUE(part == block_of(sum, me.rank));
  ASSERT_EQ(run("all_gather", {.buffer = bytes(part), .outputs = even_blocks(whole, ranks)}), "");
  EXPECT_TRUE(whole == sum);
  ASSERT_EQ(run("all_to_all", {.inputs = even_blocks(data, ranks), .outputs = even_blocks(data, ranks)}), "");
  for (int rank = 0; rank < ranks; ++rank)
    EXPECT_TRUE(block_of(data, rank) == block_of(values_of(rank, count), me.rank));
}

TEST_P(Engines, CollectivesAreRightOnEveryLayout) {
  const std::vector<std::vector<int>> layouts{{0},       {0, 0},       {0, 0, 0},
                                              {0, 1, 2}, {0, 1, 1, 0}, {0, 1, 0, 2, 0, 1, 2}};
  for (const auto& hosts : layouts) {
    run_ranks(hosts, [](Rank& me) {
      const auto group = me.group(1);
      for (size_t block : {0, 1, 1001, 90'001}) check_collectives(me, *group, block);
    });
  }
}

class WithHelpers : public Engines {};
INSTANTIATE_TEST_SUITE_P(, WithHelpers, testing::Values("shm_threads", "tcp_threads"), kNamedAfterLink);

TEST_P(WithHelpers, CollectivesAreRight) {
  for (const auto& hosts : {std::vector{0, 0}, {0, 0, 1}}) {
    run_ranks(hosts, [](Rank& me) {
      const auto group = me.group(1);
      for (size_t block : {1001, 250'001}) check_collectives(me, *group, block);
    });
  }
}

TEST_P(WithHelpers, SharedBuffersAreReducedInPlace) {
  run_ranks({0, 0, 0}, [](Rank& me) {
    const auto group = me.group(1);
    Values data = values_of(me.rank, 700'001);
    const auto memory = allocate_shared_memory(bytes(data).size());
    const Bytes shared(memory.get(), bytes(data).size());
    std::ranges::copy(bytes(data), shared.begin());
    ASSERT_EQ(me.run(*group, me.prepared("all_reduce", {.buffer = shared})), "");
    data = sum_of(3, data.size());
    EXPECT_TRUE(std::ranges::equal(shared, bytes(data)));
    EXPECT_EQ(group->last_used[index_of(operation_named("all_reduce"))].scale_up, Algorithm::zero_copy);
  });
}

TEST_P(Engines, CollectivesAreRightOnManyRanks) {
  std::vector<int> apart(19);
  std::iota(apart.begin(), apart.end(), 0);
  for (const auto& hosts : {std::vector<int>(19), apart}) {
    run_ranks(hosts, [](Rank& me) {
      const auto group = me.group(1);
      for (size_t block : {3, 5003}) check_collectives(me, *group, block);
    });
  }
}

TEST_P(Engines, ThreadsShareAnEngine) {
  run_ranks({0, 0, 1}, [](Rank& me) {
    std::vector<std::jthread> threads;
    for (uint64_t id = 1; id <= 3; ++id) {
      threads.emplace_back([&me, id] {
        const auto group = me.group(id);
        for (size_t round = 0; round < 10; ++round) check_collectives(me, *group, round * id * 997);
        me.engine.close(*group);
      });
    }
  });
}

TEST_P(Engines, WorkProgressesInTheBackground) {
  run_ranks({0, 0}, [](Rank& me) {
    const auto group = me.group(1);
    const auto queue = std::make_shared<CompletionQueue>();
    Values data = values_of(me.rank, 500'000), sent = data, got(data.size());
    const int other = 1 - me.rank;
    const std::shared_ptr<Request> requests[] = {
        me.start(*group, std::make_shared<SendRecv>(true, bytes(sent), Dtype::int32, other, 5)),
        me.start(*group, std::make_shared<Collective>(me.sum(data))),
        me.start(*group, std::make_shared<SendRecv>(false, bytes(got), Dtype::int32, kAnySource, 5))};
    for (uint64_t token = 0; token < 3; ++token) me.engine.watch(*requests[token], queue, token);
    for (int left = 3; left > 0; --left) EXPECT_FALSE(requests[queue->pop(60s).value()]->error);
    EXPECT_TRUE(data == sum_of(2, data.size()));
    EXPECT_TRUE(got == values_of(other, got.size()));
    EXPECT_EQ(requests[2]->source, other);
  });
}

TEST_P(Engines, AMismatchFailsEveryRank) {
  // Rank 2 first connects to rank 3 in this call. With delayed frames, it sometimes finds that rank gone
  // before it hears of the mismatch.
  const int rounds = GetParam() == std::string("reordering") ? 60 : 3;
  for (int round = 0; round < rounds; ++round) {
    const size_t odd_count = std::array{0, 10, 2'000'000}[round % 3];
    run_ranks({0, 0, 1, 2, 3}, [&](Rank& me) {
      const auto group = me.group(1);
      Values data(me.rank == 3 ? odd_count : 300'000);
      const std::string error = me.run(*group, me.sum(data));
      EXPECT_NE(error.find("ranks disagree on collective #1"), std::string::npos) << error;
    });
  }
}

TEST_P(Engines, AnExitIsNamedByEveryRank) {
  run_ranks({0, 0, 1, 2, 3}, [&](Rank& me) {
    const auto group = me.group(1);
    if (me.rank == 4) return;
    Values data(300'000);
    const std::string error = me.run(*group, me.sum(data));
    EXPECT_TRUE(error.starts_with("rank 4 (here) exited")) << error;
  });
}

TEST_P(Engines, ATimeoutNamesTheAbsentAmongManyRanks) {
  std::vector<int> hosts(70);
  std::iota(hosts.begin(), hosts.end(), 0);
  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  for (int& host : hosts) host /= 7;
  std::barrier all(hosts.size());
  run_ranks(hosts, [&](Rank& me) {
    const auto group = me.group(1);
    all.arrive_and_wait();
    if (me.rank != 45) {
      auto barrier = std::make_shared<Collective>(Call());
      if (me.rank == 3) barrier->timeout = 2s;
      const std::string error = me.finish(*me.start(*group, barrier));
      EXPECT_NE(error.find("rank 45 (here) did not call it"), std::string::npos) << error;
    }
    all.arrive_and_wait();
  });
}

TEST_P(Engines, AnAbortFromAnotherThreadEndsAWait) {
  std::barrier all(2);
  run_ranks({0, 0}, [&](Rank& me) {
    const auto group = me.group(1);
    all.arrive_and_wait();
    if (me.rank == 0) {
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(50ms);
        me.engine.with_lock([&] { group->fail(Error(Fault::aborted, "stop")); });
      });
      Values data(1'000'000);
      EXPECT_EQ(me.run(*group, me.sum(data)), "stop");
    }
    all.arrive_and_wait();
  });
}

// Every token goes to every rank, and to two rows there. Its width takes two tiles.
TEST_P(Engines, DispatchAndCombineRows) {
  constexpr size_t kRanks = 3, kTokens = 21, kHidden = 9001, kArrivals = kRanks * kTokens;
  run_ranks({0, 0, 0}, [](Rank& me) {
    const auto group = me.group(1);
    const auto tokens_of = [](int rank) {
      const Values values = values_of(rank, kTokens * kHidden);
      return std::vector<float>(values.begin(), values.end());
    };
    std::vector<float> tokens = tokens_of(me.rank), rows(2 * kArrivals * kHidden);
    std::vector<int64_t> sent, places, counts(kRanks, kTokens);
    for (int64_t index = 0; index < int64_t{kArrivals}; ++index) {
      sent.push_back(index % kTokens);
      places.insert(places.end(), {index, -1, index + int64_t{kArrivals}});
    }
    const TensorPair pair{reinterpret_cast<std::byte*>(tokens.data()),
                          reinterpret_cast<std::byte*>(rows.data()), 4 * kHidden};
    const auto job =
        std::make_shared<RowExchange>(RowExchange{.layout = {sent, counts, counts, places.data(), 3},
                                                  .pairs = {pair},
                                                  .dtype = Dtype::float32,
                                                  .num_tokens = kTokens});
    ASSERT_EQ(me.run(*group, {.signature = {.operation = operation_named("dispatch")}, .rows = job}), "");
    for (size_t block = 0; block < 2 * kRanks; ++block)
      EXPECT_TRUE(std::ranges::equal(std::span(rows).subspan(block * tokens.size(), tokens.size()),
                                     tokens_of(block % kRanks)));
    ASSERT_EQ(me.run(*group, {.signature = {.operation = operation_named("combine")}, .rows = job}), "");
    EXPECT_TRUE(std::ranges::equal(tokens, tokens_of(me.rank),
                                   [](float sum, float one) { return sum == 2 * kRanks * one; }));
  });
}

}  // namespace
}  // namespace shoal
