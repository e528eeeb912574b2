#include "link/fabric/fabric_link.h"

namespace shoal {

class FabricLink::RouteOutlet final : public Outlet {
 public:
  explicit RouteOutlet(fabric::Route& route) : route_(route) {}
  bool pump() override { return route_.pump_out(); }
  bool holding() const override { return route_.holding(); }
  void let_go_of(Transfer& transfer) override { route_.let_go_of(transfer); }

 private:
  fabric::Route& route_;
};

class FabricLink::RouteInlet final : public Inlet {
 public:
  explicit RouteInlet(fabric::Route& route) : route_(route) {}
  bool pump() override { return route_.pump_in(); }
  bool on_readable() override { return route_.on_readable(); }

 private:
  fabric::Route& route_;
};

Address FabricLink::listen(const fabric::DomainOptions& options, uint16_t first_port, uint16_t last_port) {
  if (!domain_) {
    timer_watch_.reset();
    timer_watch_.emplace(poller(), timer_.emplace().number(), EPOLLIN, [this] { timer_->clear(); });
    domain_ = fabric::Domain::open(options);
  }
  return TcpLink::listen(options.ip, first_port, last_port);
}

fabric::Route& FabricLink::route_of(Connection& connection) {
  mark_unflushed(connection);
  return routes_.try_emplace(&connection, *domain_, connection).first->second;
}

std::unique_ptr<Outlet> FabricLink::make_outlet(Connection& connection) {
  send_at_once(connection.out_socket.number());
  return std::make_unique<RouteOutlet>(route_of(connection));
}

std::unique_ptr<Inlet> FabricLink::make_inlet(Connection& connection, Descriptor) {
  return std::make_unique<RouteInlet>(route_of(connection));
}

std::unique_ptr<Registration> FabricLink::register_memory(Bytes memory, Writers writers) {
  return domain_->register_memory(memory, writers);
}

void FabricLink::access(bool writing, Peer& peer, Target target, Transfer& transfer) {
  if (!transfer.registration) throw Error(Fault::usage, "a read or write needs registered memory");
  transfer.channel = nullptr;
  transfer.size = 0;
  transfer.status = Status::peer_lost;
  if (!peer.loss) route_of(static_cast<Connection&>(peer)).access(writing, target, transfer);
}

void FabricLink::cancel(Transfer& transfer) {
  if (transfer.status != Status::pending || transfer.channel) return TcpLink::cancel(transfer);
  const auto holder =
      std::ranges::find_if(routes_, [&](auto& entry) { return entry.second.holds(transfer); });
  remove_peer(*holder->first);
  transfer.status = Status::cancelled;
}

bool FabricLink::poll(std::vector<Event>& events) {
  // The sockets first, so that the fabric does not act for a peer that has gone.
  bool moved = TcpLink::poll(events);
  for (size_t index = 0; index < connections().size(); ++index) {
    Connection& connection = *connections()[index];
    if (!connection.inlet || !take_in(connection)) continue;
    moved = true;
    if (!connection.loss) mark_unflushed(connection);
  }
  return report(events) || moved;
}

bool FabricLink::prepare_sleep(bool expecting) {
  Time first = Time::max();
  for (const auto& [connection, route] : routes_) first = std::min(first, route.deadline());
  if (first == Time()) return false;
  if (timer_) timer_->ring_by(first);
  return TcpLink::prepare_sleep(expecting);
}

}  // namespace shoal
