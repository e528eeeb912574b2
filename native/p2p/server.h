// Answers one peer's requests. Every range is checked here, whatever the peer's metadata says.
#pragma once

#include <list>

#include "p2p/cargo.h"

namespace shoal::p2p {

class Server {
 public:
  Server(Desk& desk, const Line& line) : desk_(desk), line_(line) {}

  // Throws if the note is malformed.
  void on_note(Header header, std::string_view note);
  bool advance();
  // Asks for the leases on withdrawn regions back.
  void recall();
  void on_lost() { leases_.clear(); }

  bool is_idle() const { return orders_.empty(); }
  bool lends() const { return !leases_.empty(); }
  bool is_loaded() const { return bytes_ > Job::kShort; }

 private:
  struct Order {
    Order(Desk& desk, Header header) : id(header.id), is_write(header.kind == Kind::write), cargo(desk) {}

    enum class Phase : uint8_t { preparing, moving, storing, dropped } phase = Phase::preparing;
    const uint64_t id;
    const bool is_write;
    bool is_inline = false;
    size_t size = 0;
    std::vector<Pin> pins;
    Cargo cargo;
    std::string data, notification;
  };
  struct Lease {
    Pin pin;
    bool is_recalled = false;
  };

  void on_request(Header header, std::string_view note);
  std::optional<Complaint> admit(Order& order, std::span<const Range> ranges);
  void on_lease(Header header, std::string_view note);
  void refuse(Order& order, Complaint complaint, std::string_view text = {});
  void drop(Order& order);
  bool advance(Order& order);

  Desk& desk_;
  const Line& line_;
  std::list<Order> orders_;
  size_t bytes_ = 0;  // of the orders
  std::unordered_map<uint64_t, Lease> leases_;
  std::string text_;
};

}  // namespace shoal::p2p
