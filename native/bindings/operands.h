// Turns the Python buffers of one call into contiguous bytes of one dtype.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "bindings/runtime.h"

namespace shoal {

std::optional<Dtype> dtype_of(nb::dlpack::dtype dtype);
nb::dlpack::dtype dlpack_dtype_of(Dtype dtype);

enum class Access { read, write };

// An Operands keeps its buffers alive. All its methods need the GIL.
class Operands {
 public:
  // With `raw`, a buffer is a tuple (address, elements, dtype's index, owner), which is taken on trust. A
  // buffer for the direct path has a fifth field, its *place*; see bindings/direct.cpp.
  explicit Operands(bool raw) : raw_(raw) {}
  Operands(Operands&&) noexcept;
  ~Operands();

  Bytes one(nb::handle buffer, Access access);
  // Returns a block for each rank, from a list of buffers or from one buffer. Rank i gets `splits[i]` rows of
  // a single buffer, or an equal share if there are no splits.
  Array<Bytes> blocks(nb::handle buffers, Access access, int ranks, nb::handle splits = nb::none());
  // Keeps `owner` alive too.
  void keep(nb::handle owner);
  Dtype dtype() const { return *dtype_; }
  // It is not valid for host memory.
  nb::handle place() const { return place_; }
  // Makes `request` copy its results into the buffers that are not contiguous. The request must end before
  // this object is destroyed.
  void write_back_after(Request& request) const;

 private:
  struct Held;
  Held& hold(nb::handle buffer, Access access);

  const bool raw_;
  std::optional<Dtype> dtype_;
  nb::handle place_;
  Held* last_ = nullptr;
};

}  // namespace shoal
