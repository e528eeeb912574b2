#include "bindings/direct.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"

namespace shoal {
namespace {

using direct::DirectGroup;

// Where and how a call's device buffers are used.
struct Place {
  explicit Place(const Operands& operands) {
    const auto [owner, stream_number, seconds] =
        nb::cast<std::tuple<DirectHandle*, uintptr_t, std::optional<double>>>(operands.place());
    handle = owner;
    stream = reinterpret_cast<device::Handle>(stream_number);
    timeout = from_seconds(seconds.value_or(owner->group.timeout()));
  }

  DirectHandle* handle;
  device::Handle stream;
  Duration timeout;
};

}  // namespace

DirectHandle::DirectHandle(GroupHandle& group, const device::Device& device, DirectGroup::Options options,
                           nb::object load_kernel, nb::object allocate)
    : group(group), group_object_(nb::find(group)), load_kernel_(load_kernel), allocate_(allocate) {
  direct_ = without_gil(
      [&] { return std::make_unique<DirectGroup>(group.engine, group.group(), device, options); });
}

DirectHandle::~DirectHandle() {
  if (group.engine.is_inherited()) static_cast<void>(direct_.release());
  ReleasedGil released;
  direct_.reset();
}

DirectGroup& DirectHandle::get() const {
  if (group.engine.is_inherited()) throw Error(Fault::usage, "a forked child cannot use its parent's GPU");
  return *direct_;
}

DirectGroup::Kernels DirectHandle::kernels_for(const Signature& signature) {
  if (!direct::uses_kernels(get().topology())) return {};
  if (!copy_) copy_ = nb::cast<device::Kernel>(load_kernel_(nb::none(), nb::none()));
  if (signature.operation == direct::kSendRecv || !info(signature.operation).reduces) return {&*copy_};
  const std::pair key(signature.dtype, signature.reduction);
  if (!reductions_.contains(key)) {
    const nb::object loaded = load_kernel_(info(signature.dtype).name, name_of(signature.reduction));
    reductions_.emplace(key, nb::cast<device::Kernel>(loaded));
  }
  return {&*copy_, &reductions_.at(key)};
}

nb::object DirectHandle::issue(Call call, Operands& operands, bool async_op) {
  const Place place(operands);
  DirectGroup& direct = place.handle->get();
  const DirectGroup::Kernels kernels = place.handle->kernels_for(call.signature);
  // Across hosts, the pipeline has a stream of its own.
  const bool is_beside = async_op && direct.topology().host_count() == 1;
  const device::Handle stream =
      is_beside ? without_gil([&] { return direct.side_stream_after(place.stream); }) : place.stream;
  const nb::object other_stream = is_beside ? nb::cast(reinterpret_cast<uintptr_t>(stream)) : nb::none();
  std::byte* scratch = nullptr;
  if (const size_t size = direct::scratch_size(direct.topology(), call)) {
    const nb::object raw = place.handle->allocate_(size, other_stream);
    operands.keep(raw);
    scratch = reinterpret_cast<std::byte*>(nb::cast<uintptr_t>(raw[0]));
  }
  std::shared_ptr<Collective> pipeline =
      without_gil([&] { return direct.issue(std::move(call), scratch, kernels, stream, place.timeout); });
  return pipeline ? place.handle->group.issue(std::move(pipeline), operands, async_op) : other_stream;
}

nb::object DirectHandle::issue(const SendRecv& op, Operands& operands) {
  const Place place(operands);
  DirectGroup& direct = place.handle->get();
  const device::Kernel& copy = *place.handle->kernels_for({.operation = direct::kSendRecv}).copy;
  const device::Handle stream =
      without_gil([&] { return direct.issue(op, copy, place.stream, place.timeout).handle; });
  return nb::cast(reinterpret_cast<uintptr_t>(stream));
}

void bind_direct(nb::module_& module) {
  using Unlocked = nb::call_guard<ReleasedGil>;
  module.attr("MAX_LANES") = direct::kMaxLanes;
  nb::class_<DirectHandle>(module, "DirectGroup")
      .def("__init__",
           [](DirectHandle* self, GroupHandle& group, const device::Device& device, size_t lanes,
              size_t buffer_size, bool has_channels, nb::object load_kernel, nb::object allocate) {
             new (self)
                 DirectHandle(group, device, {lanes, buffer_size, has_channels}, load_kernel, allocate);
           })
      .def_prop_ro("arena_size", [](DirectHandle& self) { return self.get().arena_size(); })
      .def("load_kernels",
           [](DirectHandle& self) {
             self.kernels_for({.operation = operation_named("all_reduce"), .dtype = Dtype::float32});
           })
      .def(
          "connect",
          [](DirectHandle& self, std::vector<device::Memory> arenas) { self.get().connect(arenas); },
          Unlocked())
      .def("check_itself",
           [](DirectHandle& self, double seconds) {
             const DirectGroup::Kernels kernels =
                 self.kernels_for({.operation = operation_named("all_reduce"), .dtype = Dtype::float32});
             without_gil([&] { self.get().check_itself(kernels, from_seconds(seconds)); });
           })
      .def("start", [](DirectHandle& self) { self.get().monitor.arm(); })
      .def(
          "check", [](DirectHandle& self) { self.get().monitor.check(); }, Unlocked())
      .def(
          "event_after",
          [](DirectHandle& self, uintptr_t stream) {
            auto event = std::make_unique<device::Event>(self.get().device);
            event->record({self.get().device, reinterpret_cast<device::Handle>(stream)});
            return event;
          },
          Unlocked())
      .def(
          "join",
          [](DirectHandle& self, uintptr_t stream, const device::Event& event) {
            self.get().join(reinterpret_cast<device::Handle>(stream), event);
          },
          Unlocked())
      .def("is_gone", [](DirectHandle& self, int member) { return self.get().monitor.is_gone(member); })
      .def("close", [](DirectHandle& self) {
        self.group.finish_collectives();
        without_gil([&] { self.get().close(); });
      });
}

}  // namespace shoal
