// Carries frames, reads and writes over libfabric: InfiniBand, RoCE, EFA and its software providers. It is a
// TCP link underneath: that connection admits the peer, wakes it, and tells of its exit.
#pragma once

#include "link/fabric/route.h"
#include "link/tcp/tcp_link.h"

namespace shoal {

class FabricLink final : public TcpLink, private OneSided {
 public:
  ~FabricLink() override { lose_all(); }

  // As TcpLink::listen. The first call loads libfabric, and its device serves for the life of the link.
  Address listen(const fabric::DomainOptions& options, uint16_t first_port = 0, uint16_t last_port = 0);
  // The provider and its device.
  std::string describe() const { return domain_->provider() + " on " + domain_->device(); }

  std::string_view name() const override { return "fabric"; }
  void cancel(Transfer& transfer) override;
  std::unique_ptr<Registration> register_memory(Bytes memory, Writers writers) override;
  OneSided* one_sided() override { return this; }
  bool poll(std::vector<Event>& events) override;
  bool prepare_sleep(bool expecting) override;

 private:
  class RouteOutlet;
  class RouteInlet;

  void read(Peer& peer, Target from, Transfer& into) override { access(false, peer, from, into); }
  void write(Peer& peer, Target to, Transfer& from) override { access(true, peer, to, from); }
  void access(bool writing, Peer& peer, Target target, Transfer& transfer);
  std::unique_ptr<Outlet> make_outlet(Connection& connection) override;
  std::unique_ptr<Inlet> make_inlet(Connection& connection, Descriptor attachment) override;
  void on_lost(Connection& connection) override { routes_.erase(&connection); }
  fabric::Route& route_of(Connection& connection);

  std::unique_ptr<fabric::Domain> domain_;
  std::unordered_map<Connection*, fabric::Route> routes_;
  std::optional<Timer> timer_;
  std::optional<Poller::Watch> timer_watch_;
};

}  // namespace shoal
