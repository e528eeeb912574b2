// The direct path of one group: calls on device memory that do not pass through Python's staging.
// src/shoal/torch/_direct.py sets it up together with the other ranks.
#pragma once

#include "direct/algorithms.h"
#include "direct/call_order.h"
#include "direct/faults.h"

namespace shoal::direct {

// Any thread may call any method, but not under the engine's lock.
class DirectGroup {
 public:
  struct Options {
    size_t lanes;
    size_t buffer_size;  // of the collectives' mailboxes on each rank
    bool has_channels;   // whether there are mailboxes for sends and receives too
  };
  // The kernel is compiled for each dtype and reduction, and once for copies.
  struct Kernels {
    const device::Kernel *copy = nullptr, *reduce = nullptr;
  };

  DirectGroup(Engine& engine, Group& group, const device::Device& device, Options options);
  ~DirectGroup();

  const Topology& topology() const { return group_.topology(); }
  // It is 0 if this group uses no kernels.
  size_t arena_size() const;
  // `arenas` has the arena of each rank of this host.
  void connect(std::vector<device::Memory> arenas);
  // Runs a few small calls, and throws unless their results are right. `kernels` sum float32.
  void check_itself(Kernels kernels, Duration timeout);

  // Returns the group's own stream for asynchronous calls, after making it wait for the work in `stream`.
  device::Handle side_stream_after(device::Handle stream);
  // Queues a call on `stream`. Across hosts, the caller must then submit the request that this returns.
  std::shared_ptr<Collective> issue(Call call, std::byte* scratch, Kernels kernels, device::Handle stream,
                                    Duration timeout);
  // Queues a send or a receive behind the work in `stream`. It runs on its channel's stream, which is
  // returned, so that it blocks no other.
  const device::Stream& issue(const SendRecv& op, const device::Kernel& copy, device::Handle stream,
                              Duration timeout);
  // Makes `stream` wait for `event`.
  void join(device::Handle stream, const device::Event& event);

  // Waits for the calls that the callers' streams depend on, ends all others, and closes the peers' arenas.
  void close();

  const device::Device& device;
  Monitor monitor;

 private:
  // One direction between this rank and another of its host.
  struct Channel {
    Channel(const device::Device& device, Mailboxes mailboxes) : mailboxes(mailboxes), stream(device) {}
    const Mailboxes mailboxes;
    const device::LastingStream stream;
  };

  size_t collective_sets() const { return topology().host_count() == 1 ? 1 : 2; }
  Layout collective_layout() const;
  Mailboxes collective_mailboxes(size_t set) const;
  Channel& channel(int member, bool is_outgoing);
  void launch(const Mailboxes& mailboxes, const device::Kernel& kernel, const device::Stream& stream,
              const Exchange& exchange, Duration timeout) const;

  Group& group_;
  const Options options_;
  std::mutex mutex_;
  std::vector<device::Memory> arenas_;
  device::Memory control_;  // a word that is set once a kernel has given up, and all mailboxes' steps
  // Across hosts, a pipeline's last kernel runs beside later calls, and so has the second set.
  std::vector<Mailboxes> collectives_;
  std::map<std::pair<int, bool>, Channel> channels_;
  std::optional<PipelineBuffers> pipeline_buffers_;
  device::Event event_;
  CallOrder order_;
  std::optional<device::LastingStream> side_stream_;
  std::vector<device::Memory> self_check_buffers_;  // Freeing them may wait for all kernels of the GPU.
  std::set<device::Handle> callers_streams_;
  bool is_closed_ = false;
};

}  // namespace shoal::direct
