// Binds the direct path of shoal.ep.
#include "direct/expert_mailboxes.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings/module.h"

namespace shoal {
namespace {

using direct::ExpertMailboxes;
using FieldRow = std::tuple<std::string, size_t, size_t, std::vector<std::string>>;
using LaunchRow = std::tuple<const device::Kernel*, unsigned, std::vector<int64_t>>;

class MailboxesHandle {
 public:
  MailboxesHandle(GroupHandle& group, const device::Device& device, const std::vector<FieldRow>& rows)
      : group_(group), group_object_(nb::find(group)) {
    std::vector<ExpertMailboxes::Field> fields;
    for (const FieldRow& row : rows) fields.push_back(std::make_from_tuple<ExpertMailboxes::Field>(row));
    mailboxes_ = without_gil(
        [&] { return std::make_unique<ExpertMailboxes>(group.engine, group.group(), device, fields); });
  }
  MailboxesHandle(const MailboxesHandle&) = delete;
  ~MailboxesHandle() {
    if (group_.engine.is_inherited()) static_cast<void>(mailboxes_.release());
    ReleasedGil released;
    mailboxes_.reset();
  }

  ExpertMailboxes& get() const {
    if (group_.engine.is_inherited()) throw Error(Fault::usage, "a forked child cannot use its parent's GPU");
    return *mailboxes_;
  }

 private:
  GroupHandle& group_;
  nb::object group_object_;
  std::unique_ptr<ExpertMailboxes> mailboxes_;
};

}  // namespace

void bind_expert_mailboxes(nb::module_& module) {
  using Self = MailboxesHandle;
  using Unlocked = nb::call_guard<ReleasedGil>;
  module.attr("BOX_HEADER_BYTES") = sizeof(direct::Header);
  nb::class_<Self>(module, "ExpertMailboxes")
      .def(nb::init<GroupHandle&, const device::Device&, const std::vector<FieldRow>&>())
      .def_prop_ro("state", [](Self& self) { return self.get().state(); })
      .def_prop_ro("status", [](Self& self) { return self.get().monitor.address(); })
      .def(
          "connect",
          [](Self& self, size_t box_size, std::vector<device::Memory> arenas) {
            self.get().connect(std::move(arenas), box_size);
          },
          Unlocked())
      .def(
          "disconnect", [](Self& self) { self.get().disconnect(); }, Unlocked())
      .def(
          "launch",
          [](Self& self, uintptr_t stream, const std::vector<LaunchRow>& rows) {
            std::vector<ExpertMailboxes::Launch> launches;
            for (const auto& [kernel, programs, parameters] : rows)
              launches.push_back({kernel, programs, {parameters.begin(), parameters.end()}});
            self.get().launch(reinterpret_cast<device::Handle>(stream), std::move(launches));
          },
          Unlocked())
      .def("start", [](Self& self) { self.get().monitor.arm(); })
      .def(
          "check", [](Self& self) { self.get().monitor.check(); }, Unlocked())
      .def("is_gone", [](Self& self, int member) { return self.get().monitor.is_gone(member); });
}

}  // namespace shoal
