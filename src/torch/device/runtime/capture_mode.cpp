#include "torch/device/runtime/capture_mode.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

namespace foothill::npu {
namespace {

thread_local CaptureMode capture_mode = CaptureMode::kNone;

}  // namespace

void set_capture_mode(CaptureMode mode) { capture_mode = mode; }

bool is_capturing() { return capture_mode != CaptureMode::kNone; }

void refuse_if_capturing(const char* what) {
  TORCH_CHECK(!is_capturing(), what, " makes the host wait for the device, which is not permitted ",
              "while an NPUGraph is being captured");
}

void intercept_operators(bool on) {
  c10::impl::tls_set_dispatch_key_included(kCaptureKey,
                                           on || capture_mode == CaptureMode::kIntoGraph);
}

}  // namespace foothill::npu
