#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "bindings/runtime.h"

namespace shoal {

std::optional<Dtype> dtype_of(nb::dlpack::dtype dtype);

enum class Access { read, write };

// The Python buffers of one call, as contiguous bytes of one dtype. It keeps them alive. Needs the GIL.
class Operands {
 public:
  // With `raw`, a buffer is a tuple (address, elements, dtype's index, owner), which is taken on trust.
  explicit Operands(bool raw) : raw_(raw) {}
  Operands(Operands&&) noexcept;
  ~Operands();

  Bytes one(nb::handle buffer, Access access);
  // From a list of buffers, or from one that is cut up: into `splits` rows each if given, else evenly.
  Array<Bytes> blocks(nb::handle buffers, Access access, int ranks, nb::handle splits = nb::none());
  Dtype dtype() const { return *dtype_; }
  // Has `request` copy its results into the buffers that are not contiguous. It must end before this does.
  void write_back_after(Request& request) const;

 private:
  struct Held;
  Held& hold(nb::handle buffer, Access access);

  const bool raw_;
  std::optional<Dtype> dtype_;
  Held* last_ = nullptr;
};

}  // namespace shoal
