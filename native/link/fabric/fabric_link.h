// The fabric link carries frames, reads and writes over libfabric: InfiniBand, RoCE, EFA or software. It
// extends the TCP link, whose connection authenticates the peer, wakes it, and reveals its exit.
#pragma once

#include "link/fabric/peer_state.h"
#include "link/tcp/tcp_link.h"

namespace shoal {

class FabricLink final : public TcpLink, private OneSided {
 public:
  ~FabricLink() override { disconnect_all(); }

  // The first call loads libfabric, and the device that it chooses serves for the life of the link.
  Address listen(const LinkOptions& options) override;
  std::string describe() const override { return domain_->provider() + " on " + domain_->device(); }
  void cancel(Transfer& transfer) override;
  std::unique_ptr<Registration> register_memory(Bytes memory, Writers writers) override;
  OneSided* one_sided() override { return this; }
  bool poll(std::vector<Event>& events) override;
  bool prepare_sleep(bool expecting) override;

 private:
  void access(bool is_write, Peer& peer, Target target, Transfer& transfer) override;
  std::shared_ptr<FrameWriter> make_writer(Connection& connection) override;
  std::shared_ptr<FrameReader> make_reader(Connection& connection, Descriptor attachment) override;
  void on_lost(Connection& connection) override { states_.erase(&connection); }
  std::shared_ptr<fabric::PeerState> state_of(Connection& connection);

  std::unique_ptr<fabric::Domain> domain_;
  std::unordered_map<Connection*, std::shared_ptr<fabric::PeerState>> states_;
  std::optional<Timer> timer_;
};

}  // namespace shoal
