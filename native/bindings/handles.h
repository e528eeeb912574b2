// What Python holds of a group and of a request.
#pragma once

#include "bindings/operands.h"

namespace shoal {

class GroupHandle {
 public:
  GroupHandle(uint64_t id, std::string name, int rank, std::vector<Member> members, double timeout, bool raw);
  GroupHandle(const GroupHandle&) = delete;
  ~GroupHandle();

  // Null for a synchronous collective; the source for a synchronous receive; else a RequestHandle.
  nb::object issue(Call call, Operands& operands, bool async_op,
                   std::optional<double> timeout = std::nullopt);
  nb::object issue(std::shared_ptr<Mail> mail, Operands& operands, bool async_op);

  void fail(const Error& error);
  // Waits for the collectives that are under way.
  void close();
  void set_timeout(double seconds);
  double timeout() const { return timeout_; }

  Engine& engine() const;
  Group& group() const { return *group_; }

  const int rank, size;
  const bool raw;

 private:
  template <class Kind>
  void run(const std::shared_ptr<Kind>& request, Operands& operands);
  template <class Kind>
  nb::object submit(std::shared_ptr<Kind> request, Operands& operands);

  Runtime& runtime_ = Runtime::current();
  std::shared_ptr<Group> group_;
  double timeout_;
};

class RequestHandle {
 public:
  RequestHandle(GroupHandle& group, std::shared_ptr<Request> request, Operands operands);
  RequestHandle(RequestHandle&&) = default;
  ~RequestHandle();

  bool done() const { return request_->done(); }
  // With a `timeout` the request stays pending when that runs out. Without, the group's applies.
  void wait(std::optional<double> timeout);
  // Raises the error that it has ended with. Unlike wait(), that fails no group.
  void check() const;
  // Gives a collective a timeout of its own, in place of the group's.
  void set_timeout(double seconds);
  // From now on a send or receive counts as waited for, as by a thread in wait().
  void add_waiter();
  std::optional<int> source() const;
  void watch(std::shared_ptr<CompletionQueue> queue, uint64_t token);

 private:
  GroupHandle& group_;
  nb::object group_object_;
  std::shared_ptr<Request> request_;
  Operands operands_;
  bool watched_ = false;
};

}  // namespace shoal
