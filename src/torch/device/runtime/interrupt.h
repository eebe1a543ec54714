// Lets Ctrl-C end a wait that has no bound.

#pragma once

#include <chrono>
#include <functional>

namespace foothill::npu {

/// How long a wait may sleep between two calls of check_interrupt.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};

/// Runs Python's pending signal handlers, and throws what they raise, such as KeyboardInterrupt. It
/// takes the interpreter's lock and runs the program's code, so the caller must hold no mutex. On
/// any thread but Python's main one, it does nothing.
void check_interrupt();

/// Lets Python's other threads run during `wait`, if this one holds the interpreter's lock.
void without_interpreter(const std::function<void()>& wait);

/// The bindings supply the bodies of those two.
struct Interpreter {
  void (*check_interrupt)() = [] {};
  void (*unlocked)(const std::function<void()>&) = [](const auto& wait) { wait(); };
};
void set_interpreter(Interpreter interpreter);

}  // namespace foothill::npu
