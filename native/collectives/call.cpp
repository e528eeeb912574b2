#include "collectives/call.h"

#include "base/error.h"

namespace shoal {
namespace {

uint64_t elements(Bytes bytes, Dtype dtype) { return bytes.size() / info(dtype).size; }

Call start(Operation operation, Bytes buffer, Dtype dtype, int root = -1) {
  return {
      .signature = {.operation = operation, .dtype = dtype, .root = root, .count = elements(buffer, dtype)},
      .buffer = buffer};
}

void set_reduction(Call& call, Reduction reduction, int ranks) {
  call.signature.reduction = reduction;
  call.reducer = Reducer(call.signature.dtype, reduction, ranks);
}

void sign_blocks(Signature& signature, const Array<Bytes>& blocks) {
  signature.count = 0;
  for (Bytes block : blocks) {
    signature.count += elements(block, signature.dtype);
    signature.shape = mix(signature.shape, block.size());
  }
}

void check_block(const Call& call, Bytes block, int rank) {
  if (block.size() == call.buffer.size()) return;
  const Dtype dtype = call.signature.dtype;
  throw Error(Fault::usage, std::string(name_of(call.signature.operation)) + ": the block of rank " +
                                std::to_string(rank) + " has " + std::to_string(elements(block, dtype)) +
                                " elements, but this rank's single buffer has " +
                                std::to_string(elements(call.buffer, dtype)));
}

bool overlap(Bytes a, Bytes b) {
  return !a.empty() && !b.empty() && a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

// An input that the call's own results would overwrite is read from a copy. One that lies exactly on
// `harmless` is not: that is an operation in place.
void protect(Call& call, Bytes& input, std::span<const Bytes> outputs, Bytes harmless) {
  if (input.data() == harmless.data()) return;
  if (std::ranges::none_of(outputs, [&](Bytes output) { return overlap(input, output); })) return;
  const Buffer& copy = call.copies.emplace_back(input.size());
  std::ranges::copy(input, copy.data());
  input = copy.span();
}

void protect_all(Call& call, std::span<const Bytes> outputs, int rank, Bytes own_output) {
  std::vector<Bytes> sorted;
  if (outputs.size() > 16) {
    std::ranges::copy_if(outputs, std::back_inserter(sorted), [](Bytes output) { return !output.empty(); });
    std::ranges::sort(sorted, {}, &Bytes::data);
  }
  for (size_t other = 0; other < call.inputs.size(); ++other) {
    Bytes& input = call.inputs[other];
    std::span<const Bytes> near = outputs;
    if (outputs.size() > 16) {
      const auto after = std::ranges::lower_bound(sorted, input.data() + input.size(), {}, &Bytes::data);
      near = {after - (after != sorted.begin()), after};
    }
    protect(call, input, near, static_cast<int>(other) == rank ? own_output : Bytes());
  }
}

Array<Bytes> only_block(size_t ranks, int rank, Bytes block) {
  Array<Bytes> blocks(ranks);
  blocks[rank] = block;
  return blocks;
}

Call exchange(Call call, int rank, Array<Bytes> outputs, Array<Bytes> inputs) {
  call.outputs = std::move(outputs);
  call.inputs = std::move(inputs);
  protect_all(call, call.outputs.span(), rank, call.outputs[rank]);
  return call;
}

}  // namespace

void check_rank(const char* role, int rank, int ranks) {
  if (rank >= 0 && rank < ranks) return;
  throw Error(Fault::usage, std::string(role) + " " + std::to_string(rank) +
                                " is not a rank of this group, " + "which has ranks 0 to " +
                                std::to_string(ranks - 1));
}

Call Call::all_reduce(int ranks, Bytes buffer, Dtype dtype, Reduction reduction) {
  Call call = start(Operation::all_reduce, buffer, dtype);
  set_reduction(call, reduction, ranks);
  return call;
}

Call Call::reduce(int ranks, Bytes buffer, Dtype dtype, Reduction reduction, int root) {
  check_rank("root", root, ranks);
  Call call = start(Operation::reduce, buffer, dtype, root);
  set_reduction(call, reduction, ranks);
  return call;
}

Call Call::broadcast(int ranks, Bytes buffer, Dtype dtype, int root) {
  check_rank("root", root, ranks);
  return start(Operation::broadcast, buffer, dtype, root);
}

Call Call::all_gather(int rank, Array<Bytes> outputs, Bytes input, Dtype dtype) {
  Call call = start(Operation::all_gather, input, dtype);
  check_block(call, outputs[rank], rank);
  sign_blocks(call.signature, outputs);
  protect(call, call.buffer, outputs.span(), outputs[rank]);
  call.outputs = std::move(outputs);
  return call;
}

Call Call::reduce_scatter(int rank, Bytes output, Array<Bytes> inputs, Dtype dtype, Reduction reduction) {
  Call call = start(Operation::reduce_scatter, output, dtype);
  check_block(call, inputs[rank], rank);
  set_reduction(call, reduction, inputs.size());
  sign_blocks(call.signature, inputs);
  call.inputs = std::move(inputs);
  protect_all(call, {&output, 1}, rank, output);
  return call;
}

Call Call::gather(int rank, Array<Bytes> outputs, Bytes input, Dtype dtype, int root) {
  const int ranks = outputs.size();
  check_rank("root", root, ranks);
  Call call = start(Operation::gather, input, dtype, root);
  for (int other = 0; rank == root && other < ranks; ++other) check_block(call, outputs[other], other);
  return exchange(std::move(call), rank, std::move(outputs), only_block(ranks, root, input));
}

Call Call::scatter(int rank, Bytes output, Array<Bytes> inputs, Dtype dtype, int root) {
  const int ranks = inputs.size();
  check_rank("root", root, ranks);
  Call call = start(Operation::scatter, output, dtype, root);
  for (int other = 0; rank == root && other < ranks; ++other) check_block(call, inputs[other], other);
  return exchange(std::move(call), rank, only_block(ranks, root, output), std::move(inputs));
}

Call Call::all_to_all(int rank, Array<Bytes> outputs, Array<Bytes> inputs, Dtype dtype) {
  Call call = start(Operation::all_to_all, {}, dtype);
  for (size_t other = 0; other < inputs.size(); ++other) {
    call.balance += mix(mix(rank, other << 32), inputs[other].size());
    call.balance -= mix(mix(other, uint64_t(rank) << 32), outputs[other].size());
  }
  return exchange(std::move(call), rank, std::move(outputs), std::move(inputs));
}

}  // namespace shoal
