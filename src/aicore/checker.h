#pragma once

#include "aicore/core.h"

namespace foothill::aicore {

/// Holds one access against the history of the bytes that it touches, and adds it to that history.
/// It finds reads of unwritten memory, missing waits between pipes, and races between blocks.
class Checker {
 public:
  Checker(Core& core, InstructionId id, const char* argument, const Tensor& tensor)
      : core_(core), launch_(core.launch()), id_(id), argument_(argument), tensor_(tensor) {}

  void read(const Footprint& footprint);

  /// To be called before the write. Without `data`, the bytes become undefined.
  void write(const Footprint& footprint, const Bytes* data);

 private:
  bool is_concurrent(InstructionId earlier) const;
  void check_wait(InstructionId earlier, const char* verb, const char* earlier_verb);
  void report_race(InstructionId earlier, std::int64_t address, const char* verb,
                   const char* earlier_verb);
  void check_write_race(const History& history, std::int64_t address, std::int64_t size,
                        const std::byte* data);
  std::int64_t element_at(std::int64_t address) const;

  Core& core_;
  const Launch& launch_;
  InstructionId id_;
  const char* argument_;
  const Tensor& tensor_;
};

}  // namespace foothill::aicore
