#pragma once

#include <functional>
#include <utility>

#include "aicore/launch.h"
#include "aicore/pipes.h"
#include "aicore/text.h"

namespace foothill::aicore {

/// Holds one access against the history of the bytes that it touches, and adds it to that history.
/// It finds reads of unwritten memory, missing waits between pipes, and races between blocks.
class Checker {
 public:
  /// `other` is the second line that a finding names, if there is one.
  using Report = std::function<void(Fault fault, Text detail, Site other)>;

  /// `id` is the instruction that makes the access, and `timeline` is that of its block.
  Checker(const Launch& launch, const Timeline& timeline, InstructionId id, const char* argument,
          const Tensor& tensor, Report report)
      : launch_(launch),
        timeline_(timeline),
        id_(id),
        instruction_(launch.logged(id)),
        argument_(argument),
        tensor_(tensor),
        report_(std::move(report)) {}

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

  const Launch& launch_;
  const Timeline& timeline_;
  InstructionId id_;
  Instruction instruction_;
  const char* argument_;
  const Tensor& tensor_;
  Report report_;
};

}  // namespace foothill::aicore
