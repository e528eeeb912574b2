// The object behind Python's DirectGroup. A raw buffer on a device names it, together with the caller's
// stream.
#pragma once

#include "bindings/handles.h"
#include "direct/direct_group.h"

namespace shoal {

class DirectHandle {
 public:
  // `load_kernel` takes the names of a dtype and a reduction, or two Nones for copies. `allocate` takes a
  // number of bytes, and returns device memory as a raw buffer.
  DirectHandle(GroupHandle& group, const device::Device& device, direct::DirectGroup::Options options,
               nb::object load_kernel, nb::object allocate);
  DirectHandle(const DirectHandle&) = delete;
  ~DirectHandle();

  direct::DirectGroup& get() const;
  direct::DirectGroup::Kernels kernels_for(const Signature& signature);

  // On one host this returns None. Across hosts it returns what GroupHandle::issue() does.
  static nb::object issue(Call call, Operands& operands, bool async_op);
  // Returns the stream on which `op` runs.
  static nb::object issue(const SendRecv& op, Operands& operands);

  GroupHandle& group;

 private:
  const nb::object group_object_, load_kernel_, allocate_;
  std::unique_ptr<direct::DirectGroup> direct_;
  std::optional<device::Kernel> copy_;
  std::map<std::pair<Dtype, Reduction>, device::Kernel> reductions_;
};

}  // namespace shoal
