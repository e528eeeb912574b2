// Sprays a peer's frames over many UDP port pairs, which the network hashes onto different paths. It is a TCP
// link underneath: that connection admits the peer, tells of its exit, and is the path of last resort.
#pragma once

#include "link/spray/flow.h"
#include "link/spray/udp.h"
#include "link/tcp/tcp_link.h"

namespace shoal {

struct SprayOptions {
  static constexpr size_t kMaxPaths = 256, kMaxInterfaces = 8;

  std::vector<std::string> ips;  // one for each interface
  uint16_t first_port = 0, last_port = 0;
  size_t paths = 64;
  spray::Control control = spray::Control::swift;
  bool offloads = true;
};

struct PathCounters {
  std::string from, to;
  bool alive;
  uint64_t bytes, resends;
  Duration delay;
};

class SprayLink final : public TcpLink {
 public:
  SprayLink();
  ~SprayLink() override;

  // As TcpLink::listen. The first call's options hold for the life of the link, unless they are for loopback.
  Address listen(const SprayOptions& options);
  // Of all peers. The TCP connection is the path from "tcp".
  std::vector<PathCounters> counters() const;

  std::string_view name() const override { return "spray"; }
  bool poll(std::vector<Event>& events) override;
  bool prepare_sleep(bool expecting) override;

 private:
  class Route;
  class RouteOutlet;
  class RouteInlet;
  struct Port {
    Port(const Address& address, bool offloads) : socket(locate_ip(address), offloads), address(address) {}
    spray::UdpSocket socket;
    Address address;
    size_t interface = 0;
    bool is_announced = true, is_retired = false;
  };

  std::unique_ptr<Outlet> make_outlet(Connection& connection) override;
  std::unique_ptr<Inlet> make_inlet(Connection& connection, Descriptor attachment) override;
  std::shared_ptr<Route> route_of(Connection& connection);
  void open_ports(const Address& listening);
  void on_readable(Port& port);
  void on_timer();

  SprayOptions options_;
  std::list<Port> ports_;
  spray::Granter granter_;
  std::unordered_map<uint64_t, Route*> by_token_;
  std::unordered_map<const Connection*, std::weak_ptr<Route>> by_connection_;
  List<Route, Route> touched_;
  std::optional<Timer> timer_;
  std::optional<Poller::Watch> timer_watch_;
  bool has_warned_ = false;
};

}  // namespace shoal
