#include "torch/device/interrupt.h"

namespace foothill::npu {
namespace {

void (*installed_interrupt_check)() = nullptr;

}  // namespace

void check_interrupt() {
  if (installed_interrupt_check != nullptr) installed_interrupt_check();
}

void set_interrupt_check(void (*check)()) { installed_interrupt_check = check; }

}  // namespace foothill::npu
