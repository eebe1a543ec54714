// Everything that differs between the releases of PyTorch, by the release that brought it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StorageImpl.h>
#include <torch/version.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <chrono>
#include <fstream>
#include <memory>
#include <string>
#include <utility>

#define FOOTHILL_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

#if FOOTHILL_TORCH_SINCE(2, 8)
#define FOOTHILL_OVERRIDE_SINCE_2_8 override

namespace foothill::npu {

inline constexpr c10::ScalarType kFloat4x2 = at::kFloat4_e2m1fn_x2;

using c10::CachingAllocator::format_size;

/// Guards on a condition on sizes. False if it depends on the values of a tensor.
inline bool guard_or_false(const c10::SymBool& condition) {
  return TORCH_GUARD_OR_FALSE(condition);
}

/// Adds no guard, so it may be false for a condition that holds.
inline bool statically_known_true(const c10::SymBool& condition) {
  return TORCH_STATICALLY_KNOWN_TRUE(condition);
}

/// Whether it is the error of a kernel's dispatch on dtypes.
inline bool is_not_implemented(const c10::Error& error) {
  return dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr;
}

}  // namespace foothill::npu
#else
#define FOOTHILL_OVERRIDE_SINCE_2_8

// Only the device's hooks are asked for pinned memory.
namespace at {
using HostAllocator = c10::Allocator;
inline void setHostAllocator(c10::DeviceType /*type*/, HostAllocator* /*allocator*/) {}
}  // namespace at

namespace foothill::npu {

/// Without a dtype for a pair of float4, that of any two 4-bit values stands for it.
inline constexpr c10::ScalarType kFloat4x2 = at::kBits4x2;

using c10::CachingDeviceAllocator::format_size;

inline bool guard_or_false(const c10::SymBool& condition) {
  return condition.has_hint() && condition.guard_bool(__FILE__, __LINE__);
}

inline bool statically_known_true(const c10::SymBool& condition) {
  return condition.maybe_as_bool().value_or(false);
}

/// That dispatch throws a plain error, which only its words tell from others.
inline bool is_not_implemented(const c10::Error& error) {
  return dynamic_cast<const c10::NotImplementedError*>(&error) != nullptr ||
         error.msg().find("\" not implemented for '") != std::string::npos;
}

}  // namespace foothill::npu
#endif

#if FOOTHILL_TORCH_SINCE(2, 9)
#define FOOTHILL_OVERRIDE_SINCE_2_9 override

namespace foothill::npu {

using c10::DeviceAllocator;
using c10::MempoolId_t;

inline constexpr bool kSdpaKernelSetsOverrideable = true;

template <class Backend>
void set_timeout(Backend& backend, std::chrono::milliseconds timeout) {
  backend.setTimeout(timeout);
}

}  // namespace foothill::npu
#else
#define FOOTHILL_OVERRIDE_SINCE_2_9

namespace foothill::npu {

using DeviceAllocator = c10::Allocator;
using MempoolId_t = std::pair<unsigned long long, unsigned long long>;

/// torch.nn.attention.sdpa_kernel leaves that backend enabled, whichever it is asked for.
inline constexpr bool kSdpaKernelSetsOverrideable = false;

template <class Backend>
void set_timeout(Backend& /*backend*/, std::chrono::milliseconds /*timeout*/) {
  C10_THROW_ERROR(NotImplementedError, "Changing a group's timeout needs PyTorch 2.9 or later");
}

}  // namespace foothill::npu
#endif

#if FOOTHILL_TORCH_SINCE(2, 10)
#define FOOTHILL_OVERRIDE_SINCE_2_10 override

namespace foothill::npu {

using c10::DeviceCapability;

inline void install_autograd_fallback() {}

}  // namespace foothill::npu
#else
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#define FOOTHILL_OVERRIDE_SINCE_2_10

namespace foothill::npu {

struct DeviceCapability {};

/// Lets an npu run operators that have no autograd kernel, such as the collectives, as a CPU does.
inline void install_autograd_fallback() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::AutogradPrivateUse1;
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) return;
  static torch::Library library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  library.fallback(torch::autograd::basicAutogradNotImplementedFallback());
}

}  // namespace foothill::npu
#endif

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

/// Makes `is_watched` true until the storage next hands out a mutable pointer.
inline void watch_mutable_pointer(c10::StorageImpl& storage) {
  if (!storage.has_materializer()) storage.set_materializer([](c10::StorageImpl* /*storage*/) {});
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
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

// Its own header would bring in Python's.
TORCH_API c10::impl::PyInterpreter* getPyInterpreter();

namespace foothill::npu {

using PreMulSumSupplement = c10d::NCCLPreMulSumSupplement;

/// Makes the storage the only holder of copy-on-write bytes. PyTorch ends that, without a copy,
/// when it hands out a mutable pointer. It can do so only for bytes that are their own deleter's
/// context.
inline void watch_mutable_pointer(c10::StorageImpl& storage) {
  namespace cow = c10::impl::cow;
  c10::DataPtr& bytes = storage._mutable_data_ptr_no_checks();
  if (bytes.get() == nullptr || bytes.get() != bytes.get_context()) return;
  auto* const context = new cow::COWDeleterContext(bytes.move_context());
  storage.set_data_ptr_noswap({bytes.get(), context, cow::cow_deleter, bytes.device()});
}

inline bool is_watched(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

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
  (*getPyInterpreter())->dispatch(op, stack);
  return true;
}

}  // namespace foothill::npu
#endif
