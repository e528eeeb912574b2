// What the shared-memory and TCP links have in common: connecting, admitting, and noticing a peer's end.
//
// Each direction has its own socket, dialled by the side that sends. So two peers never race to connect, and
// no data comes in on a sending socket: that would make the kernel reset it when the process exits, and drop
// what was still on its way.
#pragma once

#include <sys/socket.h>

#include <list>

#include "base/timer.h"
#include "link/stream/handshake.h"
#include "link/stream/poller.h"
#include "link/stream/session.h"

namespace shoal {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = 0;
  std::string text;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

// Writes a session's frames.
class Outlet {
 public:
  virtual ~Outlet() = default;
  // A descriptor to hand to the other side, or -1.
  virtual int attachment() const { return -1; }
  // Sends what fits, and says whether that was anything.
  virtual bool pump() = 0;
  // Whether it holds frames that it has taken but not sent.
  virtual bool holding() const { return false; }
  // Whether it can only go on once its socket is writable.
  virtual bool blocked() const { return false; }
  virtual void let_go_of(Transfer&) {}
};

// Reads frames into a session.
class Inlet {
 public:
  virtual ~Inlet() = default;
  // Takes in a bounded amount, and says whether that was anything. Throws if the frames are malformed.
  virtual bool pump() = 0;
  // Its socket is readable. False once the other side has closed it and all has been delivered.
  virtual bool on_readable() = 0;
  // One of its receives is about to be cancelled.
  virtual void let_go_of(SessionChannel&) {}
};

struct Connection : Session, Listed<Connection>, std::enable_shared_from_this<Connection> {
  Connection(const Address& address, size_t window, bool loopback)
      : Session(window, loopback), address(address) {}

  const Address address;
  Descriptor out_socket, in_socket;
  std::optional<Poller::Watch> out_watch, in_watch;
  std::optional<Caller> caller;
  std::unique_ptr<Outlet> outlet;
  std::unique_ptr<Inlet> inlet;
  bool awaits_writable = false;

  bool redial = false;
  int broken_handshakes = 0;
  std::optional<Time> unreachable_since;
  // Why sending failed. The peer is lost only once what it sent has been read.
  std::optional<Loss> send_failure;
  Time last_heard;
};

class StreamLink : public Link {
 public:
  std::shared_ptr<Peer> add_peer(const Address& address) override;
  void remove_peer(Peer& peer) override;
  Channel& open(Peer& peer, uint64_t id) override;
  void close(Channel& channel) override;
  void send(Channel& channel, Transfer& transfer) override;
  void receive(Channel& channel, Transfer& transfer) override;
  void cancel(Transfer& transfer) override;
  void notify(Peer& peer, std::string note, Urgency urgency) override;
  bool notes_sent(const Peer& peer) const override;
  bool flush() override;
  bool busy() const override { return !unflushed_.empty(); }
  int descriptor() const override { return poller_.number(); }

 protected:
  explicit StreamLink(size_t window);
  ~StreamLink() override;

  virtual SocketAddress locate(const Address& address) const = 0;
  // The address at which the peer at the other end of `socket` can call back.
  virtual Address return_address(int socket) const = 0;
  virtual std::unique_ptr<Outlet> make_outlet(Connection& connection) = 0;
  virtual std::unique_ptr<Inlet> make_inlet(Connection& connection, Descriptor attachment) = 0;
  // Its outlet and inlet are gone.
  virtual void on_lost(Connection&) {}

  static Descriptor open_socket(int family);
  static Connection& connection_of(Channel& channel) {
    return static_cast<Connection&>(static_cast<SessionChannel&>(channel).session);
  }
  void accept_on(Descriptor listener);
  void lose_all();
  Poller& poller() { return poller_; }
  bool service_sockets() { return poller_.dispatch(); }
  // Pumps the inlet, which may lose the peer and so remove it from connections().
  bool take_in(Connection& connection);
  bool report(std::vector<Event>& events);
  bool has_events() const { return !events_.empty(); }
  void mark_unflushed(Connection& connection) { unflushed_.push(connection); }
  const std::vector<Connection*>& connections() const { return live_; }

  const Address identity_ = Address::random();

 private:
  struct Listener {
    Descriptor socket;
    std::optional<Poller::Watch> watch;
  };
  struct Visitor {
    Descriptor socket;
    Callee callee;
    std::optional<Poller::Watch> watch;
  };

  std::shared_ptr<Connection> connect(const Address& address);
  void dial(Connection& connection);
  void on_dial_error(Connection& connection, int error);
  void continue_dialling(Connection& connection);
  void on_out_socket(Connection& connection);
  void stop_sending(Connection& connection, Loss why);
  void accept(Listener& listener);
  void admit(std::list<Visitor>::iterator visitor);
  bool is_being_admitted(const Connection& connection) const;
  void on_in_socket(Connection& connection);
  void collect(Connection& connection);
  void lose(Connection& connection, Loss why);
  void arm_timer();
  void on_timer();

  const size_t window_;
  Poller poller_;
  Timer timer_;
  Poller::Watch timer_watch_;
  std::list<Listener> listeners_;
  std::list<Visitor> visitors_;
  std::unordered_map<uint64_t, std::shared_ptr<Connection>> by_id_;
  std::vector<Connection*> live_;
  List<Connection, Connection> unflushed_;
  std::vector<Event> events_;
};

}  // namespace shoal
