#include "direct/proxy.h"

#include "base/thread.h"

namespace shoal::direct {
namespace {

// A kernel cannot wake a thread. The proxy polls without a pause for as long as the next layer may take.
constexpr auto kSpin = 5ms;
constexpr auto kNap = 200us;
constexpr auto kClosing = 2s;

std::vector<int> ranks_of_other_hosts(const Topology& topology) {
  std::vector<int> ranks;
  for (int distance = 1; distance < topology.size(); ++distance) {
    const int rank = topology.everyone.shifted(distance);
    if (topology.host_of[rank] != topology.host_of[topology.rank]) ranks.push_back(rank);
  }
  return ranks;
}

Bytes fields_of(Header& header) {
  return std::as_writable_bytes(std::span(&header, 1)).subspan(offsetof(Header, signature));
}

Bytes payload_of(Header& header) { return {reinterpret_cast<std::byte*>(&header + 1), header.size}; }

}  // namespace

// One exchange. It is a collective of the group, which gives it the usual timeouts and errors.
class Proxy::Transmission final : public Collective {
 public:
  Transmission(const Proxy& proxy, uint32_t step, size_t turn)
      : Collective({.signature = {.operation = operation_named("dispatch")}}),
        proxy_(proxy),
        step_(step),
        turn_(turn) {}

  Task start(Context& context, const Topology&, Choice&) override {
    struct Traffic {
      Message header_out, payload_out, header_in, payload_in;
      bool has_header = false, has_payload = false;
    };
    const std::vector<int>& ranks = proxy_.peers_;
    std::vector<Traffic> traffic(ranks.size());
    for (size_t peer = 0; peer < ranks.size(); ++peer) {
      Header& out = proxy_.header(peer, /*is_outbox=*/true, turn_);
      context.receive(traffic[peer].header_in, ranks[peer], fields_of(inbox(peer)));
      context.send(traffic[peer].header_out, ranks[peer], fields_of(out));
      if (out.size > 0) context.send(traffic[peer].payload_out, ranks[peer], payload_of(out));
    }
    for (size_t left = ranks.size(); left > 0;) {
      bool moved = false;
      for (size_t peer = 0; peer < ranks.size(); ++peer) {
        Traffic& own = traffic[peer];
        Header& in = inbox(peer);
        if (!own.has_header && own.header_in.ok()) {
          if (in.size > proxy_.box_size_ - sizeof(Header))
            throw Error(Fault::mismatch, "ranks disagree on the size of an expert dispatch");
          if (in.size > 0) context.receive(own.payload_in, ranks[peer], payload_of(in));
          moved = own.has_header = true;
        }
        if (own.has_header && !own.has_payload && own.payload_in.ok()) {
          std::atomic_ref(in.flag).store(step_, std::memory_order_release);
          moved = own.has_payload = true;
          --left;
        }
      }
      if (left > 0) co_await context.yield_or_wait(moved);
    }
    for (Traffic& own : traffic) {
      co_await context.wait(own.header_out);
      co_await context.wait(own.payload_out);
    }
  }

 private:
  Header& inbox(size_t peer) const { return proxy_.header(peer, /*is_outbox=*/false, turn_); }

  const Proxy& proxy_;
  const uint32_t step_;
  const size_t turn_;
};

Proxy::Proxy(Engine& engine, Group& group, const device::Device& device, size_t box_size)
    : engine_(engine),
      group_(group),
      box_size_(box_size),
      peers_(ranks_of_other_hosts(group.topology())),
      boxes_(device::Memory::pinned(device, 4 * peers_.size() * box_size)),
      thread_(start_thread("shoal-proxy", [this] { run(); })) {}

Proxy::~Proxy() {
  should_stop_ = true;
  thread_.join();
}

size_t Proxy::offset(size_t peer, bool is_outbox, size_t turn) const {
  return (4 * peer + 2 * is_outbox + turn) * box_size_;
}

Header& Proxy::header(size_t peer, bool is_outbox, size_t turn) const {
  return *reinterpret_cast<Header*>(boxes_.host + offset(peer, is_outbox, turn));
}

device::Address Proxy::address(int rank, bool is_outbox, size_t turn) const {
  return boxes_.address + offset(std::ranges::find(peers_, rank) - peers_.begin(), is_outbox, turn);
}

bool Proxy::is_posted(uint32_t step, size_t turn) const {
  for (size_t peer = 0; peer < peers_.size(); ++peer) {
    if (std::atomic_ref(header(peer, /*is_outbox=*/true, turn).flag).load(std::memory_order_acquire) != step)
      return false;
  }
  return true;
}

bool Proxy::transmit(uint32_t step, size_t turn) {
  const auto request = std::make_shared<Transmission>(*this, step, turn);
  engine_.submit(group_, std::shared_ptr<Collective>(request));
  for (Time deadline = Clock::now() + kClosing; !engine_.wait(*request, 100ms);) {
    if (!should_stop_) deadline = Clock::now() + kClosing;
    if (Clock::now() < deadline) continue;
    const Membership& members = group_.members();
    const Error closed(Fault::aborted, members.full_name(members.rank()), " closed its end",
                       members.on_group());
    engine_.with_lock([&] { group_.fail(closed); });
  }
  // The failure ends the kernels' waits.
  if (request->error) engine_.with_lock([&] { group_.fail(*request->error); });
  return !request->error;
}

void Proxy::run() {
  Time last = Clock::now();
  for (uint32_t step = 2, turn = 0;;) {
    const bool is_stopping = should_stop_;
    if (is_posted(step, turn)) {
      if (!transmit(step, turn)) return;
      step += 2;
      turn ^= 1;
      last = Clock::now();
    } else if (is_stopping) {
      return;
    } else {
      Clock::now() - last < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace shoal::direct
