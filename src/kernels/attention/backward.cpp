// The backward pass. A task is one block of a head group's keys: it owns their gradients, and
// recomputes their weights for one block of rows after another.
//
// All tasks of a group add to the same query gradients. They take each block of rows in the order
// of their keys, so the sums need no lock or private copy and do not depend on the threads.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

#include "kernels/attention/head_group.h"
#include "support/integers.h"
#include "support/memory.h"
#include "support/parallel.h"

namespace foothill {
namespace {

/// About how many rows are the depth of one addition to the keys' gradients.
constexpr std::int64_t kBlockRows = 96;
/// Head groups are taken in waves whose float32 query gradients fit this, or else one at a time.
constexpr std::int64_t kWaveBytes = std::int64_t{8} << 20;
constexpr std::int64_t kWaveGroups = 256;

/// A head group, and what its tasks share.
struct Job {
  HeadGroup group;
  SequenceGradients gradients;
  std::int64_t first_row;  ///< In the wave's arrays.
  std::int64_t first_task;
};

/// The sizes that all tasks share.
struct Shape {
  Shape(const Attention& attention, const Microkernel& kernel)
      : strip(strip_rows(kernel)),
        block_rows(round_up(kBlockRows, strip)),
        query_stride(round_up(attention.key_width, kColumnPadding)) {}

  std::int64_t strip;
  std::int64_t block_rows;
  std::int64_t query_stride;
};

/// A task's place in line. Rows are taken from the last to the first, since under a causal mask
/// every task has the last ones.
class Turn {
 public:
  /// Each of `progress` is the first row that its task is done with; the last one is this task's.
  explicit Turn(std::span<std::atomic<std::int64_t>> progress) : progress_(progress) {}
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { done_with(0); }

  /// Tasks start in order, so those that it waits for are running.
  void wait_for(std::int64_t row) {
    while (progress_.size() > 1 && progress_.front() == 0) progress_ = progress_.subspan(1);
    for (const auto& earlier : progress_.first(progress_.size() - 1)) {
      while (earlier > row) std::this_thread::yield();
    }
  }
  void done_with(std::int64_t row) { progress_.back() = row; }

 private:
  std::span<std::atomic<std::int64_t>> progress_;
};

/// A packed operand, with room for its largest size.
class Packed {
 public:
  static Packed left(const Microkernel& kernel, std::int64_t rows, std::int64_t depth) {
    return {left_bytes(kernel, rows, depth), left_stride(kernel, depth)};
  }
  static Packed right(const Microkernel& kernel, std::int64_t depth, std::int64_t columns) {
    return {right_bytes(kernel, depth, columns), right_stride(kernel, depth)};
  }
  operator Panels() const { return {memory_.data(), stride_}; }

 private:
  Packed(std::int64_t size, std::int64_t stride) : memory_(size), stride_(stride) {}

  Scratch memory_;
  std::int64_t stride_;
};

/// One thread's memory, and the loops over rows. The gradients of keys and values are summed
/// transposed, which makes the weights a right operand as they lie.
class Worker {
 public:
  Worker(const Attention& attention, const KernelTable& table, const Shape& shape)
      : attention_(attention),
        table_(table.attention),
        kernel_(table.gemm.family(attention.dtype, attention.dtype).tiled),
        shape_(shape),
        key_width_(attention.key_width),
        value_width_(attention.value_width),
        widest_(round_up(larger(key_width_, value_width_), kColumnPadding)),
        keys_(Packed::right(kernel_, kKeyBlock, key_width_)),
        keys_transposed_(Packed::right(kernel_, key_width_, kKeyBlock)),
        values_transposed_(Packed::right(kernel_, value_width_, kKeyBlock)),
        weights_(Packed::right(kernel_, shape.block_rows, kKeyBlock)),
        score_gradients_(Packed::right(kernel_, shape.block_rows, kKeyBlock)),
        left_(Packed::left(kernel_, larger(widest_, shape.strip), larger(widest_, kKeyBlock))),
        copies_(2 * shape.block_rows * widest_ * kWordBytes),
        strips_(3 * shape.strip * kScoreStride * kWordBytes),
        sums_(2 * widest_ * kScoreStride * kWordBytes) {}

  void run(const Job& job, Span block, const RowTotals* totals, float* query_sums,
           Turn& turn) const {
    const HeadGroup& group = job.group;
    float* key_sums = sums_.data<float>();
    float* value_sums = key_sums + widest_ * kScoreStride;
    std::fill_n(key_sums, 2 * widest_ * kScoreStride, 0.0F);
    const Matrix keys = group.keys(block, nullptr);
    kernel_.pack_right(keys, keys_);
    kernel_.pack_right(keys.transposed(), keys_transposed_);
    kernel_.pack_right(group.values(block, nullptr).transposed(), values_transposed_);

    for (std::int64_t first = round_up(group.rows(), shape_.block_rows) - shape_.block_rows;
         first >= 0; first -= shape_.block_rows) {
      const Span rows{first, smaller(first + shape_.block_rows, group.rows())};
      const Span seen = group.visible(rows, block);
      if (seen.empty()) continue;
      const std::int64_t skipped = seen.begin - block.begin;
      const Span next{larger(first - shape_.block_rows, 0), first};
      group.fetch(group.sequence().query, attention_.dtype, key_width_, next);
      group.fetch(job.gradients.out, attention_.dtype, value_width_, next);
      const Matrix queries = group.queries(rows, copies_.data());
      const Matrix out_gradients = group.like_output(
          job.gradients.out, rows, copies_.data() + shape_.block_rows * widest_ * kWordBytes);
      for (std::int64_t i = 0; i < rows.size(); i += shape_.strip) {
        const Span strip{first + i, smaller(first + i + shape_.strip, rows.end)};
        const Matrix gradients = add_strip(job, queries.block(i, 0, strip.size(), key_width_),
                                           out_gradients.block(i, 0, strip.size(), value_width_),
                                           strip, seen, skipped, i, totals + strip.begin);
        if (i == 0) turn.wait_for(first);
        multiply(gradients, right_from(kernel_, keys_, skipped, 0),
                 query_sums + strip.begin * shape_.query_stride, shape_.query_stride, key_width_,
                 true);
      }
      turn.done_with(first);
      multiply(out_gradients.transposed(), weights_, value_sums + skipped, kScoreStride,
               seen.size(), true);
      multiply(queries.transposed(), score_gradients_, key_sums + skipped, kScoreStride,
               seen.size(), true);
    }
    turn.done_with(0);
    write_transposed(group, key_sums, attention_.scale, job.gradients.key, key_width_, block);
    write_transposed(group, value_sums, 1, job.gradients.value, value_width_, block);
  }

 private:
  void multiply(const Matrix& left, Panels right, float* sums, std::int64_t stride,
                std::int64_t columns, bool accumulate) const {
    const Panels packed{Panels(left_).data, left_stride(kernel_, left.columns)};
    kernel_.pack_left(left, packed, nullptr);
    kernel_.multiply({.left = packed,
                      .right = right,
                      .right_view = {},
                      .depth = left.columns,
                      .sums = float_sums(sums, stride, left.rows, columns),
                      .accumulate = accumulate});
  }

  /// Packs a strip's weights and score gradients from `depth` on, and returns the gradients.
  Matrix add_strip(const Job& job, const Matrix& queries, const Matrix& out_gradients, Span strip,
                   Span seen, std::int64_t skipped, std::int64_t depth,
                   const RowTotals* totals) const {
    float* scores = strips_.data<float>();
    float* gradients = scores + shape_.strip * kScoreStride;
    float* keep = gradients + shape_.strip * kScoreStride;
    multiply(queries, right_from(kernel_, keys_transposed_, 0, skipped), scores, kScoreStride,
             seen.size(), false);
    multiply(out_gradients, right_from(kernel_, values_transposed_, 0, skipped), gradients,
             kScoreStride, seen.size(), false);
    table_.softmax_backward(job.group.prepare(scores, kScoreStride, strip, seen, keep), totals,
                            gradients);

    const auto as_matrix = [&](const float* data) {
      return Matrix{data, DType::kFloat32, strip.size(), seen.size(), kScoreStride};
    };
    kernel_.pack_right(as_matrix(scores), right_from(kernel_, weights_, depth, 0));
    kernel_.pack_right(as_matrix(gradients), right_from(kernel_, score_gradients_, depth, 0));
    for (std::int64_t i = 0; i < strip.size() && job.gradients.scores.data != nullptr; ++i) {
      const Span band = job.group.band_of(strip.begin + i, seen);
      std::copy_n(gradients + i * kScoreStride + (band.begin - seen.begin), band.size(),
                  job.group.typed_row(job.gradients.scores, strip.begin + i) + band.begin);
    }
    return as_matrix(gradients);
  }

  void write_transposed(const HeadGroup& group, const float* sums, float factor,
                        const Rows<void>& out, std::int64_t width, Span block) const {
    auto* rows = copies_.data<float>();
    for (std::int64_t first = 0; first < block.size(); first += kLineWords) {
      table_.transpose(sums + first, kScoreStride, round_up(width, kLineWords), kLineWords, rows,
                       widest_);
      for (std::int64_t i = 0; i < smaller(block.size() - first, kLineWords); ++i) {
        table_.store_scaled(rows + i * widest_, factor,
                            group.key_row(out, attention_.dtype, block.begin + first + i),
                            attention_.dtype, width);
      }
    }
  }

  const Attention& attention_;
  const AttentionTable& table_;
  const Microkernel& kernel_;
  const Shape& shape_;
  std::int64_t key_width_;
  std::int64_t value_width_;
  std::int64_t widest_;
  Packed keys_;
  Packed keys_transposed_;
  Packed values_transposed_;
  Packed weights_;
  Packed score_gradients_;
  Packed left_;
  Scratch copies_;
  Scratch strips_;
  Scratch sums_;
};

/// Head groups that run together.
class Wave {
 public:
  Wave(const Attention& attention, const Context& context)
      : attention_(attention),
        context_(context),
        table_(kernel_table(context.isa)),
        kernel_(table_.gemm.family(attention.dtype, attention.dtype).tiled),
        shape_(attention, kernel_) {}

  void add(std::int64_t sequence, std::int64_t key_head, const SequenceGradients& gradients) {
    const HeadGroup group(attention_, table_, sequence, key_head);
    const std::int64_t rows = round_up(group.rows(), shape_.block_rows);
    const bool full = (rows_ + rows) * shape_.query_stride * kWordBytes > kWaveBytes;
    if (full || std::ssize(jobs_) == kWaveGroups) run();
    jobs_.push_back({group, gradients, rows_, tasks_});
    rows_ += rows;
    tasks_ += blocks_of(jobs_.back());
    cycles_ +=
        product_cycles(kernel_, group.rows(), 5 * attention_.key_width, group.sequence().keys);
  }

  void run() {
    const Scratch sums(rows_ * shape_.query_stride * kWordBytes);
    const Scratch totals(rows_ * std::int64_t{sizeof(RowTotals)});
    const auto sums_of = [&](const Job& job, std::int64_t row) {
      return sums.data<float>() + (job.first_row + row) * shape_.query_stride;
    };
    for_each_row([&](const Job& job, std::int64_t row, Span ahead) {
      const std::int64_t width = attention_.value_width;
      job.group.fetch(job.group.sequence().out, attention_.out_dtype, width, ahead);
      job.group.fetch(job.gradients.out, attention_.dtype, width, ahead);
      std::fill_n(sums_of(job, row), shape_.query_stride, 0.0F);
      totals.data<RowTotals>()[job.first_row + row] = totals_of(job, row);
    });
    run_tasks(totals.data<RowTotals>(), sums.data<float>());
    for_each_row([&](const Job& job, std::int64_t row, Span ahead) {
      job.group.fetch(job.gradients.query, attention_.dtype, attention_.key_width, ahead);
      table_.attention.store_scaled(sums_of(job, row), attention_.scale,
                                    job.group.query_row(job.gradients.query, attention_.dtype, row),
                                    attention_.dtype, attention_.key_width);
    });
    jobs_.clear();
    rows_ = tasks_ = 0;
    cycles_ = 0;
  }

 private:
  static std::int64_t blocks_of(const Job& job) {
    return ceil_div(job.group.sequence().keys, kKeyBlock);
  }

  RowTotals totals_of(const Job& job, std::int64_t row) const {
    const Sequence& sequence = job.group.sequence();
    // The weights are exp(score - log_sum_exp), as if that were the largest score and the sum 1.
    const bool joined = sequence.log_sum_exp.data != nullptr;
    const float row_max = *job.group.typed_row(joined ? sequence.log_sum_exp : sequence.max, row);
    const float sum = joined ? 1 : *job.group.typed_row(sequence.sum, row);
    if (sum == 0 || row_max == -INFINITY) return {INFINITY, 0, 0};
    return {row_max, 1 / sum,
            table_.attention.dot(job.group.query_row(sequence.out, attention_.out_dtype, row),
                                 attention_.out_dtype,
                                 job.group.query_row(job.gradients.out, attention_.dtype, row),
                                 attention_.dtype, attention_.value_width)};
  }

  /// Calls `body(job, row, ahead)`, where `ahead` is a row to fetch for later, or none.
  template <class Body>
  void for_each_row(const Body& body) const {
    constexpr std::int64_t kRowsAhead = 8;
    const auto cycles = static_cast<double>(attention_.key_width + 30);
    for_each_range(context_, rows_, cycles, [&](std::int64_t begin, std::int64_t end) {
      auto job = std::ranges::upper_bound(jobs_, begin, {}, &Job::first_row) - 1;
      for (; job != jobs_.end() && job->first_row < end; ++job) {
        const std::int64_t last = smaller(end - job->first_row, job->group.rows());
        for (std::int64_t row = larger(begin - job->first_row, 0); row < last; ++row) {
          body(*job, row, Span{row + kRowsAhead, smaller(row + kRowsAhead + 1, last)});
        }
      }
    });
  }

  void run_tasks(const RowTotals* totals, float* query_sums) const {
    // Threads that start together get different groups if there are enough, and so never wait.
    const int threads = useful_threads(context_, cycles_);
    std::vector<std::pair<const Job*, std::int64_t>> order;
    order.reserve(tasks_);
    for (std::size_t first = 0; first < jobs_.size(); first += threads) {
      const auto together = std::span(jobs_).subspan(first, smaller(threads, jobs_.size() - first));
      const std::int64_t max_blocks = blocks_of(*std::ranges::max_element(together, {}, blocks_of));
      for (std::int64_t block = 0; block < max_blocks; ++block) {
        for (const Job& job : together) {
          if (block < blocks_of(job)) order.emplace_back(&job, block);
        }
      }
    }
    std::vector<std::atomic<std::int64_t>> progress(tasks_);
    for (auto& row : progress) row.store(kUnbounded, std::memory_order_relaxed);

    std::atomic<std::int64_t> next = 0;
    run_workers(context_, threads, tasks_, [&](const auto& /*unordered tasks*/) {
      const Worker worker(attention_, table_, shape_);
      with_registers_held(kernel_, [&] {
        for (std::int64_t index = next++; index < tasks_; index = next++) {
          const auto [job, block] = order[index];
          Turn turn{std::span(progress).subspan(job->first_task, block + 1)};
          const Span keys{block * kKeyBlock,
                          smaller((block + 1) * kKeyBlock, job->group.sequence().keys)};
          worker.run(*job, keys, totals + job->first_row,
                     query_sums + job->first_row * shape_.query_stride, turn);
        }
      });
    });
  }

  const Attention& attention_;
  const Context& context_;
  const KernelTable& table_;
  const Microkernel& kernel_;
  Shape shape_;
  std::vector<Job> jobs_;
  std::int64_t rows_ = 0;
  std::int64_t tasks_ = 0;
  double cycles_ = 0;
};

}  // namespace

void attention_backward(const Attention& attention,
                        const std::function<SequenceGradients(std::int64_t index)>& gradients,
                        const Context& context) {
  Wave wave(attention, context);
  for (std::int64_t sequence = 0; sequence < attention.sequences; ++sequence) {
    const SequenceGradients views = gradients(sequence);
    for (std::int64_t head = 0; head < attention.key_heads; ++head) wave.add(sequence, head, views);
  }
  wave.run();
}

}  // namespace foothill
