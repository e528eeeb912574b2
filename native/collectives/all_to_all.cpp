// Every block goes directly to its rank. gather and scatter run this too, with most blocks empty.
#include "collectives/operations.h"
#include "collectives/patterns.h"

namespace shoal {

Task all_to_all(Context& context, const Layout& layout, const Call& call, Choice& choice) {
  if (layout.max_per_host > 1) choice.up = Algorithm::direct;
  if (layout.host_count() > 1) choice.out = Algorithm::direct;
  return exchange(context, layout.everyone, call.inputs.span(), call.outputs.span());
}

}  // namespace shoal
