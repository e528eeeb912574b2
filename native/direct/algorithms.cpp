// A short all_reduce is *one-shot*: every rank gets all buffers, and reduces them. A long one is *two-shot*:
// each rank reduces one shard, and the ranks then gather the shards. Across hosts, each shard is also reduced
// along its rail (see topology.h) between those two steps.
#include "direct/algorithms.h"

#include "collectives/patterns.h"

namespace shoal::direct {
namespace {

constexpr Operation kAllReduce = operation_named("all_reduce"),
                    kReduceScatter = operation_named("reduce_scatter");
// A later row of the table of operations goes through the links even on one host.
constexpr Operation kLastWithKernel = operation_named("all_to_all");
constexpr size_t kMaxOneShot = 256 * KiB;

std::vector<Bytes> as_list(const Array<Bytes>& blocks) { return {blocks.begin(), blocks.end()}; }

Exchange reduction(const Topology& topology, const Call& call, std::vector<Bytes> inputs, Bytes output) {
  Exchange exchange(topology.local.size(), call.signature);
  exchange.inputs = std::move(inputs);
  exchange.outputs[topology.local.me] = output;
  if (call.signature.reduction == Reduction::avg && topology.host_count() == 1)
    exchange.divisor = topology.size();
  return exchange;
}

Exchange copy(const Topology& topology, const Call& call, std::vector<Bytes> inputs,
              std::vector<Bytes> outputs) {
  Exchange exchange(topology.local.size(), call.signature);
  exchange.inputs = std::move(inputs);
  exchange.outputs = std::move(outputs);
  return exchange;
}

Task all_reduce_rail(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  return all_reduce_on_rail(context, topology, call.buffer, call.reducer, choice.scale_out);
}

Task reduce_scatter_rail(Context& context, const Topology& topology, const Call& call, Choice& choice) {
  choice.scale_out = Algorithm::ring;
  return ring_reduce(context, topology.rail, call.inputs.span(), call.buffer, call.reducer);
}

Plan all_reduce_in_shards(const Topology& topology, const Call& call) {
  const size_t members = topology.local.size(), size = round_up(ceil_div(call.buffer.size(), members), 256);
  std::vector<Bytes> shards;
  for (size_t member = 0; member < members; ++member)
    shards.push_back(clip(call.buffer, member * size, size));
  const Bytes own = shards[topology.local.me];
  Plan plan{.reductions = {reduction(topology, call, shards, own)},
            .copy = copy(topology, call, std::vector(members, own), shards)};
  if (topology.host_count() > 1)
    plan.across = {.run = all_reduce_rail, .buffer = own, .reads_buffer = true, .writes_buffer = true};
  return plan;
}

// For each host in turn, a rank reduces the block of its rail's rank on that host.
Plan reduce_scatter_in_two_levels(const Topology& topology, const Call& call, std::byte* scratch) {
  Plan plan{.across = {{.run = reduce_scatter_rail, .buffer = call.buffer, .writes_buffer = true}}};
  for (const std::vector<int>& ranks : topology.hosts) {
    std::vector<Bytes> blocks;
    for (int rank : ranks) blocks.push_back(call.inputs[rank]);
    const Bytes sum(scratch, blocks[topology.local.me].size());
    scratch += round_up(sum.size(), 256);
    plan.reductions.push_back(reduction(topology, call, std::move(blocks), sum));
    plan.across->inputs.push_back(sum);
  }
  return plan;
}

Plan all_on_links(const Topology& topology, const Call& call) {
  const OperationInfo& operation = info(call.signature.operation);
  const bool is_root = call.signature.root == topology.rank,
             in_place = operation.buffers == Buffers::in_place;
  // In a gather or a scatter, prepare() has already listed the single buffer as a block.
  const bool uses_buffer = in_place || operation.root == Root::none;
  const bool only_sends = operation.root == (is_root ? Root::sends : Root::receives);
  const bool only_receives = operation.root == Root::sends && !is_root;
  return {.across = {{.run = operation.run,
                      .buffer = uses_buffer ? call.buffer : Bytes(),
                      .reads_buffer = in_place ? !only_receives : operation.buffers == Buffers::gather,
                      .writes_buffer = in_place ? !only_sends : operation.buffers == Buffers::scatter,
                      .inputs = as_list(call.inputs),
                      .outputs = as_list(call.outputs)}}};
}

Plan on_one_host(const Topology& topology, const Call& call) {
  const OperationInfo& operation = info(call.signature.operation);
  const int members = topology.size(), root = call.signature.root;
  const bool is_root = root == topology.rank;
  const std::vector<Bytes> to_all(members, call.buffer), none(members);
  std::vector<Bytes> only_root = none;
  if (root >= 0) only_root[root] = call.buffer;

  if (operation.buffers == Buffers::in_place && members == 1) return {};
  if (call.signature.operation == kAllReduce) {
    if (members > 2 && call.buffer.size() > kMaxOneShot) return all_reduce_in_shards(topology, call);
    return {.reductions = {reduction(topology, call, to_all, call.buffer)}};
  }
  if (call.signature.operation == kReduceScatter && members == 1)
    return {.copy = copy(topology, call, as_list(call.inputs), to_all)};
  if (call.signature.operation == kReduceScatter)
    return {.reductions = {reduction(topology, call, as_list(call.inputs), call.buffer)}};
  if (operation.reduces)
    return {.reductions = {reduction(topology, call, only_root, is_root ? call.buffer : Bytes())}};
  if (operation.buffers == Buffers::in_place) {
    Exchange broadcast = copy(topology, call, is_root ? to_all : none, is_root ? none : only_root);
    broadcast.inputs[root] = {};
    return {.copy = broadcast};
  }
  const bool is_all_gather = call.inputs.size() == 0;
  Exchange exchange =
      copy(topology, call, is_all_gather ? to_all : as_list(call.inputs), as_list(call.outputs));
  exchange.is_pairwise = operation.buffers == Buffers::exchange;
  return {.copy = exchange};
}

}  // namespace

size_t scratch_size(const Topology& topology, const Call& call) {
  if (topology.host_count() == 1 || !uses_kernels(topology) || call.signature.operation != kReduceScatter)
    return 0;
  return topology.host_count() * round_up(max_size(call.inputs.span()), 256);
}

Plan plan(const Topology& topology, const Call& call, std::byte* scratch) {
  if (topology.host_count() == 1 && call.signature.operation <= kLastWithKernel)
    return on_one_host(topology, call);
  if (uses_kernels(topology) && call.signature.operation == kAllReduce)
    return all_reduce_in_shards(topology, call);
  if (uses_kernels(topology) && call.signature.operation == kReduceScatter)
    return reduce_scatter_in_two_levels(topology, call, scratch);
  return all_on_links(topology, call);
}

}  // namespace shoal::direct
