// Takes operator calls out of the dispatcher: into a graph, or into a blocked stream's backlog.

#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <vector>

#include "torch/device/graph/player.h"
#include "torch/device/graph/node.h"

namespace foothill::npu {

/// PyTorch keeps this key for a fake mode in C++ and registers nothing for it. It lies below
/// autograd, autocast and tensor subclasses and above every backend, which is where kernels launch.
inline constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::Fake;

/// All that has had its turn with a call before it is recorded.
inline constexpr c10::DispatchKeySet kAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
    c10::python_ks | c10::DispatchKeySet({c10::DispatchKey::Functionalize, kCaptureKey});

/// Starts to record this thread's npu operators. With `lengths_set`, attention waits for that
/// event.
void begin_capture(std::shared_ptr<Event> lengths_set = nullptr);
/// A chip records the stream that began the capture, and those that have since waited for one that
/// it records.
void join_capture(c10::Stream stream);
bool is_captured(c10::Stream stream);
/// The nodes recorded since the last call.
std::vector<Node> take_nodes();
void record_node(Node node);
/// Returns the random numbers that a replay needs.
std::vector<RandomRange> end_capture();

/// Whether this thread's operators are only recorded, for a graph or for a blocked stream.
bool is_capturing();

/// For whatever would make the host wait for the device.
void refuse_if_capturing(const char* what);

/// Whether this thread looks, at each operator, for a backlog on its stream.
void intercept_operators(bool on);

/// Tells whether an operator's npu kernel is Python, whose calls are recorded in its place.
using IsPython = bool (*)(const c10::OperatorHandle& op);
void set_python_test(IsPython test);

}  // namespace foothill::npu
