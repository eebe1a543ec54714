// Whether this thread's operators run, or are taken out of the dispatcher by graph/capture.cpp.

#pragma once

#include <c10/core/DispatchKeySet.h>

#include <cstdint>

namespace foothill::npu {

/// PyTorch keeps this key for a fake mode in C++ and registers nothing for it. It lies below
/// autograd, autocast and tensor subclasses and above every backend, which is where kernels launch.
/// Where it lies above tensor subclasses, dispatch_to_python gives them their turn first.
inline constexpr c10::DispatchKey kCaptureKey = c10::DispatchKey::Fake;

/// All that has had its turn with a call before it is recorded.
inline constexpr c10::DispatchKeySet kAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
    c10::python_ks | c10::DispatchKeySet({c10::DispatchKey::Functionalize, kCaptureKey});

enum class CaptureMode : std::uint8_t { kNone, kIntoGraph, kIntoBacklog };
void set_capture_mode(CaptureMode mode);

/// Whether this thread's operators are only recorded, for a graph or for a blocked stream.
bool is_capturing();

/// For whatever would make the host wait for the device.
void refuse_if_capturing(const char* what);

/// Whether this thread looks, at each operator, for a backlog on its stream.
void intercept_operators(bool on);

}  // namespace foothill::npu
