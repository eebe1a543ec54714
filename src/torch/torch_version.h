// Everything that differs between the releases of PyTorch, by the release that brought it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StorageImpl.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <fstream>
#include <memory>
#include <string>
#include <utility>

#define FOOTHILL_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

#if FOOTHILL_TORCH_SINCE(2, 11)
#define FOOTHILL_OVERRIDE_SINCE_2_11 override
#else
#define FOOTHILL_OVERRIDE_SINCE_2_11
#endif

#if FOOTHILL_TORCH_SINCE(2, 12)
#include <ATen/core/GraphImplInterface.h>

#define FOOTHILL_OVERRIDE_SINCE_2_12 override

namespace foothill::npu {

/// An npu's graph, as torch.accelerator.Graph.
template <class Graph>
class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  explicit AcceleratorGraph(const at::GraphImplArgs& /*arguments*/) {}

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode /*mode*/) override {
    graph_.capture_begin(pool, /*awaits_lengths=*/false);
  }
  void capture_end() override { graph_.capture_end(); }
  void instantiate() override {}  // A graph can be replayed as soon as it is captured.
  void replay() override { graph_.replay(); }
  void reset() override { graph_.reset(); }
  c10::MempoolId_t pool() const override { return graph_.pool(); }
  void enable_debug_mode() override {}  // A graph can always be dumped.
  void debug_dump(const std::string& path) override {
    const std::string text = graph_.describe();
    TORCH_CHECK((std::ofstream(path) << text << std::flush), "debug_dump: cannot write ", path);
  }

 private:
  Graph graph_;
};

}  // namespace foothill::npu

#define FOOTHILL_REGISTER_ACCELERATOR_GRAPH(Graph) \
  using at::GraphImplRegistry;                     \
  using at::RegistererGraphImplRegistry;           \
  REGISTER_GRAPH_IMPL(NPU, AcceleratorGraph<Graph>)
#else
#define FOOTHILL_OVERRIDE_SINCE_2_12
#define FOOTHILL_REGISTER_ACCELERATOR_GRAPH(Graph)
#endif

#if FOOTHILL_TORCH_SINCE(2, 13)
namespace foothill::npu {

using PreMulSumSupplement = c10d::PreMulSumSupplement;

/// Has PyTorch call `notify` once, when the storage next hands out a mutable pointer.
inline void watch_mutable_pointer(c10::StorageImpl& storage, void (*notify)(c10::StorageImpl*)) {
  if (!storage.has_materializer()) storage.set_materializer(notify);
}

inline bool is_watched(const c10::StorageImpl& storage) { return storage.has_materializer(); }

template <class Node, class... Arguments>
c10::intrusive_ptr<Node> make_autograd_node(Arguments&&... arguments) {
  return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
}

/// For a kernel of the Fake key: gives the call to a dispatch mode or a tensor subclass that has
/// not had its turn, and returns whether there was one. Here that key lies below them all.
inline bool dispatch_to_python(const c10::OperatorHandle& /*op*/, c10::DispatchKeySet /*below*/,
                               torch::jit::Stack* /*stack*/) {
  return false;
}

}  // namespace foothill::npu
#else
#include <c10/core/impl/PyInterpreterHooks.h>

namespace foothill::npu {

using PreMulSumSupplement = c10d::NCCLPreMulSumSupplement;

// Nothing tells of a mutable pointer, so no storage is watched, and none keeps a packed copy.
inline void watch_mutable_pointer(c10::StorageImpl& /*storage*/,
                                  void (* /*notify*/)(c10::StorageImpl*)) {}

inline bool is_watched(const c10::StorageImpl& /*storage*/) { return false; }

/// PyTorch's deleter frees a long chain of nodes without recursion.
template <class Node, class... Arguments>
std::shared_ptr<Node> make_autograd_node(Arguments&&... arguments) {
  return {new Node(std::forward<Arguments>(arguments)...), [](Node* node) { deleteNode(node); }};
}

/// The Fake key lies above Python's, whose own fallback would hide it from the calls that Python
/// then makes. This does as that fallback does, but leaves the key on.
inline bool dispatch_to_python(const c10::OperatorHandle& op, c10::DispatchKeySet below,
                               torch::jit::Stack* stack) {
  using c10::DispatchKey, c10::DispatchKeySet;
  if (!below.has(DispatchKey::Python)) return false;
  const DispatchKeySet up_to_fake(DispatchKeySet::FULL_AFTER, DispatchKey::Fake);
  const c10::impl::ExcludeDispatchKeyGuard above(DispatchKeySet(DispatchKeySet::FULL) ^
                                                 up_to_fake.add(DispatchKey::Fake));
  (*c10::impl::getGlobalPyInterpreter())->dispatch(op, stack);
  return true;
}

}  // namespace foothill::npu
#endif
