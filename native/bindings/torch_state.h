// What the fast paths must know of torch at the time of a call: its groups, and whether anything observes
// calls. src/shoal/torch/_observers.py supplies the Python objects, and says what each means.
#pragma once

#include "bindings/handles.h"
#include "bindings/tensor.h"

namespace shoal {

// A process group whose host tensors Shoal serves.
struct TorchGroup {
  nb::object group, backend;
  GroupHandle* native;
  bool serves_all_devices;
};

// The fields of torch's P2POp.
struct BatchEntry {
  bool is_send;
  nb::object tensor, group, tag, group_rank;
};

class TorchState {
 public:
  explicit TorchState(nb::handle parts);

  // Returns nothing if the call must use torch's dispatcher. `group` may be None, for the default group.
  std::optional<TorchGroup> find_group(nb::handle group, bool is_async) const;
  // These two convert between a rank in the job and a rank in `group`. They return -1 if there is none.
  int to_group_rank(nb::handle group, nb::handle global_rank) const;
  int to_global_rank(nb::handle group, int group_rank) const;
  std::optional<Reduction> reduction(nb::handle op) const;
  // Returns torch's Work for a call's request. It does what Work.of() does in Python.
  nb::object make_work(nb::list outputs, nb::handle request) const;
  // Reads an entry of batch_isend_irecv's list. It returns nothing unless that is a plain P2POp.
  std::optional<BatchEntry> read_entry(nb::handle entry) const;

  const TensorReader tensors;
  nb::object observer = nb::none();  // the recorder's; see observe_fast_paths()

 private:
  nb::handle world() const;
  // Returns None for the default group, whose ranks are the job's.
  nb::object group_ranks(nb::handle group) const;
  bool is_dispatch_redirected() const;
  bool is_observed(bool is_async) const;

  nb::object work_type_, entry_type_, isend_, irecv_;
  nb::object c10d_globals_, groups_, look_up_group_, has_function_mode_, graphs_may_wait_;
  void* const c10_;  // torch's base library, or null if this torch is too new to be read directly
  std::vector<std::pair<nb::object, nb::object>> flags_;
  std::vector<nb::object> dispatch_checks_;
  std::vector<std::pair<nb::object, Reduction>> reductions_;
};

// Returns -1 unless `value` is an int that can be a rank.
inline int as_rank(nb::handle value) {
  int rank;
  return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, rank) && rank >= 0 ? rank : -1;
}

}  // namespace shoal
