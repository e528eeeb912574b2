#include "link/spray/spray_link.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <climits>
#include <cmath>
#include <cstdio>

#include "link/spray/tunnel.h"

namespace shoal {
namespace {

using namespace spray;

constexpr size_t kMaxPorts = 64;

// The first packet through the tunnel.
struct Greeting {
  uint64_t token = 0;
  uint32_t count = 0, buffer = 0;
  struct {
    std::array<uint8_t, 16> ip;
    uint16_t family, port;
    uint32_t interface;
  } ports[kMaxPorts] = {};
};

bool is_loopback(const std::string& ip) { return ip.starts_with("127.") || ip == "::1"; }

}  // namespace

// A flow, and the sockets that stand for its paths.
class SprayLink::Route final : public Wire, public Listed<Route> {
 public:
  Route(SprayLink& link, Connection& connection)
      : connection(connection),
        flow(connection, *this, link.options_.control, link.granter_, token),
        link_(link) {
    Greeting greeting{.token = token};
    size_t buffer = 0;
    for (const Port& port : link.ports_) {
      if (!port.is_announced) continue;
      const Address& own = port.address;
      greeting.ports[greeting.count++] = {own.ip, uint16_t(own.family), uint16_t(own.port),
                                          uint32_t(port.interface)};
      buffer += port.socket.capacity();
    }
    greeting.buffer = std::min(buffer, kMaxBytesAhead);
    const ConstBytes parts[] = {bytes_of(greeting), {}};
    tunnel.add(parts);
    link.by_token_[token] = this;
  }

  ~Route() {
    link_.by_token_.erase(token);
    link_.by_connection_.erase(&connection);
  }

  void transmit(int path, std::span<const ConstBytes> parts) override {
    if (path == kTunnel) return tunnel.add(parts);
    const SocketAddress& to = remote_[ways_[path].remote];
    if (!ways_[path].port->socket.send(to, parts)) flow.sender.limit_packets(largest_packet(to));
  }

  bool read_tunnel() {
    const Time now = Clock::now();
    return tunnel.read(connection.in_socket.number(), [&](ConstBytes packet) {
      std::exchange(is_greeted_, true) ? flow.on_packet(packet, true, now, now) : on_greeting(packet);
    });
  }

  bool pump() {
    const bool has_sent = flow.pump(Clock::now());
    if (flow.sender.is_blocked() && !std::exchange(link_.has_warned_, true)) {
      std::fprintf(stderr,
                   "shoal: UDP does not get through to %s, so TCP is used; open it in the firewall, or set "
                   "SHOAL_TRANSPORT=tcp\n",
                   locate_ip(connection.address).text.c_str());
    }
    return tunnel.write(connection.out_socket.number()) || has_sent;
  }

  void add_counters(std::vector<PathCounters>& counters) const {
    const auto add = [&](std::string from, std::string to, const Path& path) {
      counters.push_back({std::move(from), std::move(to), path.alive, path.bytes, path.resends, path.delay});
    };
    add("tcp", locate_ip(connection.address).text, flow.sender.paths().tunnel());
    for (size_t index = 0; index < ways_.size(); ++index) {
      add(locate_ip(ways_[index].port->address).text, remote_[ways_[index].remote].text,
          flow.sender.paths().all()[index]);
    }
  }

  const uint64_t token = random_secret()[0];
  Connection& connection;
  Tunnel tunnel;
  Flow flow;

 private:
  struct Way {
    Port* port;
    size_t remote;
  };

  // Interfaces pair up in order, and then each port of one with each port of the other.
  void on_greeting(ConstBytes packet) {
    Greeting greeting;
    if (packet.size() == sizeof greeting) std::memcpy(&greeting, packet.data(), sizeof greeting);
    if (packet.size() != sizeof greeting || greeting.count > kMaxPorts) {
      throw Error(Fault::peer, "it does not speak the spray link's protocol");
    }
    size_t theirs = 1, largest = kLargestPacket;
    for (const auto& port : std::span(greeting.ports, greeting.count)) {
      remote_.push_back(locate_ip({.ip = port.ip, .family = port.family, .port = port.port}));
      if (remote_.size() == 1 || port.interface >= theirs)
        largest = std::min(largest, largest_packet(remote_.back()));
      theirs = std::max<size_t>(theirs, port.interface + 1);
    }
    const size_t common = std::min(theirs, link_.options_.ips.size());
    for (Port& port : link_.ports_) {
      for (size_t remote = 0; remote < remote_.size() && !port.is_retired; ++remote) {
        const auto& other = greeting.ports[remote];
        if (other.interface % common == port.interface % common && other.family == port.address.family)
          ways_.push_back({&port, remote});
      }
    }
    // At random, so that what is cut off is spread over all ports.
    for (size_t index = ways_.size(); index > 1; --index)
      std::swap(ways_[index - 1], ways_[mix(token, index) % index]);
    ways_.resize(std::min(ways_.size(), link_.options_.paths));
    flow.sender.open_paths(greeting.token, ways_.size(), std::min(largest, packet_by_tcp()), greeting.buffer);
  }

  // TCP has learnt the other end's MTU, and that of routers which clamp it.
  size_t packet_by_tcp() const {
    int segment = 0;
    socklen_t size = sizeof segment;
    getsockopt(connection.in_socket.number(), IPPROTO_TCP, TCP_MAXSEG, &segment, &size);
    constexpr size_t kLongerHeader = 24;  // TCP's, with timestamps, against UDP's
    return segment > 0 ? segment + kLongerHeader : kLargestPacket;
  }

  SprayLink& link_;
  bool is_greeted_ = false;
  std::vector<SocketAddress> remote_;
  std::vector<Way> ways_;
};

class SprayLink::RouteOutlet final : public Outlet {
 public:
  explicit RouteOutlet(std::shared_ptr<Route> route) : route_(std::move(route)) {}
  bool pump() override { return route_->pump(); }
  bool holding() const override { return route_->flow.sender.holding() || blocked(); }
  bool blocked() const override { return route_->tunnel.holding(); }
  void let_go_of(Transfer& transfer) override { route_->flow.sender.let_go_of(transfer); }

 private:
  const std::shared_ptr<Route> route_;
};

class SprayLink::RouteInlet final : public Inlet {
 public:
  RouteInlet(SprayLink& link, std::shared_ptr<Route> route) : link_(link), route_(std::move(route)) {}
  bool pump() override { return route_->flow.receiver.deliver(); }
  bool on_readable() override {
    const bool is_open = route_->read_tunnel();
    // What it sent just before its exit may still be in a socket.
    for (Port& port : link_.ports_) {
      if (!is_open) link_.on_readable(port);
    }
    pump();
    link_.touched_.push(*route_);
    return is_open;
  }
  void let_go_of(SessionChannel& channel) override { route_->flow.receiver.let_go_of(channel.id); }

 private:
  SprayLink& link_;
  const std::shared_ptr<Route> route_;
};

SprayLink::SprayLink() = default;

SprayLink::~SprayLink() { lose_all(); }

Address SprayLink::listen(const SprayOptions& options) {
  if (options.ips.empty() || options.ips.size() > SprayOptions::kMaxInterfaces) {
    throw Error(Fault::usage, "the spray link takes 1 to 8 interfaces");
  }
  const Address address = TcpLink::listen(options.ips[0], options.first_port, options.last_port);
  if (!timer_) {
    timer_.emplace();
    timer_watch_.emplace(poller(), timer_->number(), EPOLLIN, [this] { on_timer(); });
  } else if (!is_loopback(options_.ips[0]) || is_loopback(options.ips[0])) {
    return address;
  }
  // Those of a first group on one host go on serving its peers.
  for (Port& port : ports_) port.is_announced = false, port.is_retired = true;
  options_ = options;
  open_ports(address);
  return address;
}

// A range of ports has one for each rank. Then only that one receives, and the others just vary the source.
// A port that cannot be opened is done without: in the end there is TCP.
void SprayLink::open_ports(const Address& listening) {
  const bool has_range = options_.last_port != 0;
  const double each = std::ceil(1.0 * options_.paths / options_.ips.size());
  const size_t count =
      std::min<size_t>(has_range ? each : std::ceil(std::sqrt(each)), kMaxPorts / options_.ips.size());
  for (size_t interface = 0; interface < options_.ips.size(); ++interface) {
    for (size_t index = 0; index < count; ++index) {
      Address address = parse_ip(options_.ips[interface]);
      address.port = has_range && index == 0 ? listening.port : 0;
      Port& port = ports_.emplace_back(address, options_.offloads);
      if (!port.socket) {
        ports_.pop_back();
        continue;
      }
      port.address = local_end(port.socket.number());
      port.interface = interface;
      port.is_announced = !has_range || index == 0;
      port.socket.watch.emplace(poller(), port.socket.number(), EPOLLIN,
                                [this, &port] { on_readable(port); });
    }
  }
}

std::shared_ptr<SprayLink::Route> SprayLink::route_of(Connection& connection) {
  std::shared_ptr<Route> route = by_connection_[&connection].lock();
  if (!route) by_connection_[&connection] = route = std::make_shared<Route>(*this, connection);
  mark_unflushed(connection);
  return route;
}

std::unique_ptr<Outlet> SprayLink::make_outlet(Connection& connection) {
  send_at_once(connection.out_socket.number());
  // The kernel would give up on a cut path after some minutes, though the other paths work.
  const int never = INT_MAX;
  setsockopt(connection.out_socket.number(), IPPROTO_TCP, TCP_USER_TIMEOUT, &never, sizeof never);
  return std::make_unique<RouteOutlet>(route_of(connection));
}

std::unique_ptr<Inlet> SprayLink::make_inlet(Connection& connection, Descriptor) {
  return std::make_unique<RouteInlet>(*this, route_of(connection));
}

void SprayLink::on_readable(Port& port) {
  Route* route = nullptr;
  port.socket.receive([&](ConstBytes packet, Time arrival, Time now) {
    if (const uint64_t token = token_of(packet); !route || route->token != token) {
      const auto found = by_token_.find(token);
      route = found == by_token_.end() || !found->second->connection.inlet ? nullptr : found->second;
      if (!route) return;
      touched_.push(*route);
    }
    route->flow.on_packet(packet, false, arrival, now);
  });
}

bool SprayLink::poll(std::vector<Event>& events) {
  const bool moved = TcpLink::poll(events);
  if (touched_.empty()) return moved;
  while (!touched_.empty()) {
    Connection& connection = touched_.pop().connection;
    mark_unflushed(connection);
    take_in(connection);
  }
  if (granter_.grant(Clock::now())) {
    for (const auto& [token, route] : by_token_) {
      if (route->flow.receiver.owes_ack()) mark_unflushed(route->connection);
    }
  }
  report(events);
  return true;
}

void SprayLink::on_timer() {
  timer_->clear();
  const Time now = Clock::now();
  for (const auto& [token, route] : by_token_) {
    if (route->flow.sender.deadline() <= now) mark_unflushed(route->connection);
  }
}

bool SprayLink::prepare_sleep(bool expecting) {
  Time first = Time::max();
  for (const auto& [token, route] : by_token_) {
    if (route->connection.outlet && !route->connection.send_failure)
      first = std::min(first, route->flow.sender.deadline());
  }
  if (timer_) timer_->ring_by(first);
  return TcpLink::prepare_sleep(expecting);
}

std::vector<PathCounters> SprayLink::counters() const {
  std::vector<PathCounters> counters;
  for (const auto& [token, route] : by_token_) route->add_counters(counters);
  return counters;
}

}  // namespace shoal
