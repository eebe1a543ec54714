#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

namespace foothill::npu {

/// The communication that replayed steps have begun. A program's own waits are no operators, and
/// are not recorded. So each is waited for when its bytes are next needed, which is never sooner.
class InFlight {
 public:
  struct Access {
    at::Tensor tensor;
    bool is_write;
  };

  /// `work` is a c10d::Work.
  void add(c10::IValue work, std::vector<Access> accesses);
  void wait_before(const Access& access);
  void wait_for_all();
  bool empty() const { return works_.empty(); }

 private:
  struct Work {
    c10::IValue handle;
    std::vector<Access> accesses;
  };

  void wait(std::size_t index);

  std::vector<Work> works_;
};

}  // namespace foothill::npu
