#include "torch/device/runtime/interrupt.h"

namespace foothill::npu {
namespace {

Interpreter installed_interpreter;

}  // namespace

void check_interrupt() { installed_interpreter.check_interrupt(); }

void without_interpreter(const std::function<void()>& wait) {
  installed_interpreter.unlocked(wait);
}

void set_interpreter(Interpreter interpreter) { installed_interpreter = interpreter; }

}  // namespace foothill::npu
