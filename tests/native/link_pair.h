#pragma once

#include "endpoint.h"

namespace shoal {

// Two links, driven by the test's own thread.
class LinkPair : public testing::TestWithParam<const char*> {
 protected:
  struct Side : Endpoint {
    using Endpoint::Endpoint;
    Channel& channel(uint64_t id) { return link->open(*peer, id); }
    bool turn() { return link && (link->poll(events) | link->flush()); }
    void send(uint64_t id, Transfer& transfer, auto memory) {
      transfer.use(memory);
      transfer.may_lend = lends;
      link->send(channel(id), transfer);
    }
    void receive(uint64_t id, Transfer& transfer, auto memory) {
      transfer.use(memory);
      link->receive(channel(id), transfer);
    }

    std::shared_ptr<Peer> peer;
    std::vector<Event> events;
  };

  void connect() {
    a.peer = a.link->add_peer(b.address);
    b.peer = b.link->add_peer(a.address);
    if (a.threads == 1) return;
    expect_delivery(1, 1 * MiB);  // The first long message opens the sockets for the stripes.
    run_briefly();
  }

  bool run_until(const std::function<bool()>& condition, Duration limit = std::chrono::seconds(20)) {
    for (const Time end = Clock::now() + limit; !condition();) {
      if (Clock::now() > end) return false;
      a.turn();
      b.turn();
    }
    return true;
  }
  void run_briefly() {
    run_until([] { return false; }, std::chrono::milliseconds(100));
  }
  Status outcome(const Transfer& transfer) {
    run_until([&] { return transfer.status != Status::pending; });
    return transfer.status;
  }
  void expect_delivery(uint64_t id, size_t size) {
    Data sent = random_bytes(size, id + size), got(size);
    Transfer out, in;
    a.send(id, out, Bytes(sent));
    b.receive(id, in, Bytes(got));
    ASSERT_EQ(outcome(in), Status::done);
    ASSERT_EQ(outcome(out), Status::done);
    EXPECT_EQ(in.size, size);
    EXPECT_TRUE(got == sent) << size;
  }

  Side a{GetParam()}, b{GetParam()};
};

}  // namespace shoal
