// Every block goes directly to its rank. gather and scatter run this too, with most blocks empty.
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {

Task all_to_all(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  if (topology.max_per_host > 1) choice.scale_up = Algorithm::direct;
  if (topology.host_count() > 1) choice.scale_out = Algorithm::direct;
  return exchange(context, topology.everyone, call.inputs.span(), call.outputs.span());
}

}  // namespace shoal
