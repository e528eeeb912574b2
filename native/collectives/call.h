#pragma once

#include <vector>

#include "base/buffer.h"
#include "reduce/reduce.h"

namespace shoal {

enum class Operation : uint8_t {
  barrier,
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  gather,
  scatter,
  all_to_all,
  dispatch,
  combine,
};

inline constexpr const char* kOperationNames[] = {"barrier",    "all_reduce",     "reduce", "broadcast",
                                                  "all_gather", "reduce_scatter", "gather", "scatter",
                                                  "all_to_all", "dispatch",       "combine"};

constexpr const char* name_of(Operation operation) { return kOperationNames[static_cast<size_t>(operation)]; }

// What all ranks must agree on.
struct Signature {
  Operation operation = Operation::barrier;
  Dtype dtype = Dtype::uint8;
  Reduction reduction = Reduction::sum;
  uint8_t unused = 0;
  int32_t root = -1;
  uint64_t count = 0;
  uint64_t shape = 0;  // a hash of the sizes that make up `count`, where they can differ

  bool operator==(const Signature&) const = default;
};

struct RowExchange;

// One rank's arguments to a collective.
struct Call {
  Signature signature;
  Reducer reducer;
  Bytes buffer;          // the side of the operation that is one piece
  Array<Bytes> inputs;   // a block per rank, where the operation has them
  Array<Bytes> outputs;  // likewise
  std::shared_ptr<const RowExchange> rows;

  // Sums to zero over all ranks if each expects from every other what that one sends.
  uint64_t balance = 0;
  std::vector<Buffer> copies;

  // These check the arguments, and throw before anything is sent.
  static Call all_reduce(int ranks, Bytes buffer, Dtype dtype, Reduction reduction);
  static Call reduce(int ranks, Bytes buffer, Dtype dtype, Reduction reduction, int root);
  static Call broadcast(int ranks, Bytes buffer, Dtype dtype, int root);
  static Call all_gather(int rank, Array<Bytes> outputs, Bytes input, Dtype dtype);
  static Call reduce_scatter(int rank, Bytes output, Array<Bytes> inputs, Dtype dtype, Reduction reduction);
  // Blocks are empty on all but the root.
  static Call gather(int rank, Array<Bytes> outputs, Bytes input, Dtype dtype, int root);
  static Call scatter(int rank, Bytes output, Array<Bytes> inputs, Dtype dtype, int root);
  static Call all_to_all(int rank, Array<Bytes> outputs, Array<Bytes> inputs, Dtype dtype);
};

void check_rank(const char* role, int rank, int ranks);

}  // namespace shoal
