// The collectives. Each picks its algorithm from the layout and the sizes alone, never from timing.
#pragma once

#include "collectives/call.h"
#include "collectives/patterns.h"

namespace shoal {

Task all_reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer);
Task reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer, int root);
Task broadcast(Strand& strand, const Layout& layout, Bytes buffer, int root);
Task all_gather(Strand& strand, const Layout& layout, Blocks outputs, Bytes input);
Task reduce_scatter(Strand& strand, const Layout& layout, Bytes output, Blocks inputs, Reducer reducer);

inline Task move_data(Strand& strand, const Layout& layout, const Call& call) {
  const int root = call.signature.root;
  switch (call.signature.operation) {
    case Operation::barrier:
      return {};  // the agreement is all it takes
    case Operation::all_reduce:
      return all_reduce(strand, layout, call.buffer, call.reducer);
    case Operation::reduce:
      return reduce(strand, layout, call.buffer, call.reducer, root);
    case Operation::broadcast:
      return broadcast(strand, layout, call.buffer, root);
    case Operation::all_gather:
      return all_gather(strand, layout, call.outputs.span(), call.buffer);
    case Operation::reduce_scatter:
      return reduce_scatter(strand, layout, call.buffer, call.inputs.span(), call.reducer);
    case Operation::gather:
    case Operation::scatter:
    case Operation::all_to_all:
      break;
  }
  return exchange(strand, layout.everyone, call.inputs.span(), call.outputs.span());
}

}  // namespace shoal
