// Lets Ctrl-C end a wait that has no bound.

#pragma once

#include <chrono>

namespace foothill::npu {

/// How long a wait may sleep between two calls of check_interrupt.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Runs Python's pending signal handlers, and throws what they raise, such as KeyboardInterrupt. It
/// takes the interpreter's lock and runs the program's code, so the caller must hold no mutex. On
/// any thread but Python's main one, it does nothing.
void check_interrupt();

/// The bindings supply the body of check_interrupt.
void set_interrupt_check(void (*check)());

}  // namespace foothill::npu
