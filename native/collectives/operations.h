// The collectives. Each picks its algorithm from the user's choice, the layout and the sizes, never from
// timing.
#pragma once

#include "collectives/algorithm.h"
#include "collectives/call.h"
#include "collectives/patterns.h"
#include "collectives/rows.h"

namespace shoal {

Task all_reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer, Choice& choice);
Task reduce(Strand& strand, const Layout& layout, Bytes buffer, Reducer reducer, int root, Choice& choice);
Task broadcast(Strand& strand, const Layout& layout, Bytes buffer, int root, Choice& choice);
Task all_gather(Strand& strand, const Layout& layout, Blocks outputs, Bytes input, Choice& choice);
Task reduce_scatter(Strand& strand, const Layout& layout, Bytes output, Blocks inputs, Reducer reducer,
                    Choice& choice);

inline Task move_data(Strand& strand, const Layout& layout, const Call& call, Choice& choice) {
  const int root = call.signature.root;
  const bool several_hosts = layout.host_count() > 1, several_per_host = layout.most_per_host > 1;
  if (!several_hosts) choice.out = Algorithm::automatic;
  if (!several_per_host) choice.up = Algorithm::automatic;
  switch (call.signature.operation) {
    case Operation::barrier:
      if (several_per_host) choice.up = Algorithm::direct;
      if (several_hosts) choice.out = Algorithm::recursive_doubling;
      return {};  // the agreement is all it takes
    case Operation::all_reduce:
      return all_reduce(strand, layout, call.buffer, call.reducer, choice);
    case Operation::reduce:
      return reduce(strand, layout, call.buffer, call.reducer, root, choice);
    case Operation::broadcast:
      return broadcast(strand, layout, call.buffer, root, choice);
    case Operation::all_gather:
      return all_gather(strand, layout, call.outputs.span(), call.buffer, choice);
    case Operation::reduce_scatter:
      return reduce_scatter(strand, layout, call.buffer, call.inputs.span(), call.reducer, choice);
    case Operation::dispatch:
      if (call.rows) return dispatch(strand, layout.everyone, *call.rows);
      break;
    case Operation::combine:
      if (call.rows) return combine(strand, layout.everyone, *call.rows);
      break;
    case Operation::gather:
    case Operation::scatter:
    case Operation::all_to_all:
      break;
  }
  if (several_per_host) choice.up = Algorithm::direct;
  if (several_hosts) choice.out = Algorithm::direct;
  return exchange(strand, layout.everyone, call.inputs.span(), call.outputs.span());
}

}  // namespace shoal
