// Operators that write tokens into paged caches, and read sequences back.

#include <algorithm>

#include "torch/device/memory/format.h"
#include "torch/ops/attention/sequence_lengths.h"
#include "torch/ops/core/atb_outputs.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/kv_cache/pages.h"

namespace foothill::npu::paged_caches {
namespace {

constexpr Dtypes kAtbCaches = {at::kHalf, at::kBFloat16, at::kChar};
constexpr Dtypes kAnyCaches = {at::kHalf,   at::kFloat,       at::kBFloat16,     at::kChar,
                               at::kByte,   at::kShort,       at::kUInt16,       at::kInt,
                               at::kUInt32, at::kFloat8_e5m2, at::kFloat8_e4m3fn};

/// A cache, and the argument that holds its rows.
struct Side {
  const char* cache;
  const char* rows;
};
constexpr Side kKeys{"key_cache", "key"};
constexpr Side kValues{"value_cache", "value"};

/// A cache in the NZ order is (blocks, pieces, tokens, width), or has its pieces split by head.
Tensor pages_for(const Call& call, Side side, const Tensor& cache, const Tensor& rows, bool nz) {
  if (!nz) {
    call.check_rank(side.cache, cache, 4, 4);
    call.check_shape(side.cache, cache,
                     {{cache.sym_size(0), cache.sym_size(1), rows.sym_size(1), rows.sym_size(2)}});
    return cache;
  }
  call.check_rank(side.cache, cache, 4, 5);
  const std::int64_t width = 32 / cache.element_size();
  const Tensor pieces = cache.flatten(1, -3);
  TORCH_CHECK(cache.sym_size(-1) == width &&
                  pieces.sym_size(1) * width == rows.sym_size(1) * rows.sym_size(2),
              call.op(), ": in the NZ order, ", side.cache, " must have shape [blocks, ",
              rows.sym_size(1) * rows.sym_size(2) / width, ", block_size, ", width, "], but got ",
              cache.sym_sizes());
  TORCH_CHECK(!call.has_values() || pieces.is_alias_of(cache), call.op(), ": ", side.cache,
              " must be contiguous, but got strides ", cache.sym_strides());
  return pieces.transpose(1, 2);
}

/// Unknown while the call is traced, when no format can be read.
std::optional<bool> tagged_nz(const Call& call, const char* name) {
  if (!call.has_values()) return std::nullopt;
  return is_nz(format_of(call.tensor(name)));
}

/// Returns the caches if the operator is a functional form.
Results scatter(const Call& call, std::initializer_list<Side> sides, const char* slots,
                Dtypes dtypes, std::optional<bool> nz) {
  const Tensor mapping = call.tensor(slots, kIndices, 1);
  Results caches;
  std::vector<std::tuple<Tensor, Integers, Tensor>> writes;
  for (const Side side : sides) {
    const Tensor rows = call.tensor(side.rows, dtypes, 3);
    call.check_shape(slots, mapping, {{rows.sym_size(0)}});
    const Tensor cache = writable(call, call.tensor(side.cache, {rows.scalar_type()}));
    if (is_functional(call)) caches.emplace_back(cache);
    if (!nz) continue;
    const Tensor pages = pages_for(call, side, cache, rows, *nz);
    if (call.has_values()) writes.emplace_back(pages, slots_of(call, slots, pages), rows);
  }
  for (const auto& [pages, where, rows] : writes) report_shared_slots(call, where, rows);
  for (const auto& [pages, where, rows] : writes) store_rows(pages, where, rows);
  return caches;
}

Results reshape_and_cache(const Call& call) {
  call.tensor("slot_indices", {at::kInt});
  check_atb_output(call, "key_cache");
  if (!call.has("value")) return scatter(call, {kKeys}, "slot_indices", kAtbCaches, false);
  check_atb_output(call, "value_cache");
  std::optional<bool> nz = tagged_nz(call, "key_cache");
  if (nz == true) nz = tagged_nz(call, "value_cache");
  return scatter(call, {kKeys, kValues}, "slot_indices", kAtbCaches, nz);
}

Results scatter_pa_kv_cache(const Call& call) {
  call.tensor("value", {call.tensor("key").scalar_type()});
  return scatter(call, {kKeys, kValues}, "slot_mapping", kAnyCaches,
                 call.word("cache_mode", {"Norm", "PA_NZ"}) == "PA_NZ");
}

Results scatter_pa_cache(const Call& call) {
  call.require_chip(Chips::kOnly950, "this operator");
  return scatter(call, {kKeys}, "slot_mapping", kAnyCaches, false);
}

/// What the two families of gathering operators call their arguments.
struct GatherNames {
  const char* table;
  const char* lengths;
  const char* starts;
  const char* cumulative;
};
constexpr GatherNames kLoadNames{"block_table", "context_lens", "seq_starts", "cumsum"};
constexpr GatherNames kGatherNames{"block_tables", "seq_lens", "seq_offset", "is_seq_lens_cumsum"};

Integers lengths_of(const Call& call, const GatherNames& names) {
  Integers lengths = call.integers(names.lengths, 0);
  if (!call.flag(names.cumulative)) return lengths;
  TORCH_CHECK(!lengths.empty() && lengths[0] == 0 && std::ranges::is_sorted(lengths), call.op(),
              ": with ", names.cumulative, ", ", names.lengths, " must start at 0 and never fall, ",
              "but got ", c10::IntArrayRef(lengths));
  for (std::size_t i = 0; i + 1 < lengths.size(); ++i) lengths[i] = lengths[i + 1] - lengths[i];
  lengths.pop_back();
  return lengths;
}

/// A sequence is read from the first token of the block in which its start lies.
Integers gathered_slots(const Call& call, const GatherNames& names, const Tensor& pages) {
  const Integers lengths = lengths_of(call, names);
  Integers starts = call.integers(names.starts, 0, std::numeric_limits<std::int32_t>::max());
  if (call.given(names.starts)) {
    attention::check_same_count(call, names.lengths, lengths.size(), names.starts, starts.size());
  }
  starts.resize(lengths.size());
  const BlockTable table(call, names.table, pages, std::ssize(lengths));
  Integers slots;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    const std::int64_t first = starts[i] - starts[i] % pages.size(1);
    if (first != starts[i] && lengths[i] > 0) {
      report_argument(
          call.op(),
          c10::str("the chip rounds ", names.starts, " down to the start of a block, so ",
                   starts[i], " reads from token ", first),
          "Start at a multiple of the block size, and slice the result.");
    }
    for (std::int64_t j = 0; j < lengths[i]; ++j) slots.push_back(table.slot(i, first + j));
  }
  return slots;
}

void check_gather(const Call& call, const GatherNames& names, Dtypes dtypes) {
  call.tensor(names.table, kIndices, 2);
  call.tensor(names.lengths, kIndices, 1);
  call.tensor(names.starts, kIndices, 1);
  for (const Side side : {kKeys, kValues}) call.tensor(side.cache, dtypes, 4);
}

/// Rows past the last sequence are left as they are.
Results gather_into(const Call& call, const GatherNames& names, Dtypes dtypes) {
  check_gather(call, names, dtypes);
  const std::optional<bool> nz = tagged_nz(call, "key_cache");
  Results results;
  std::vector<std::pair<Tensor, Tensor>> writes;
  for (const Side side : {kKeys, kValues}) {
    const Tensor cache = call.tensor(side.cache);
    const Tensor out = writable(call, call.tensor(side.rows, {cache.scalar_type()}, 3));
    if (is_functional(call)) results.emplace_back(out);
    if (!nz) continue;
    const Tensor pages = pages_for(call, side, cache, out, *nz);
    const Integers slots = gathered_slots(call, names, pages);
    TORCH_CHECK(std::ssize(slots) <= out.size(0), call.op(), ": ", side.rows, " must have room ",
                "for ", slots.size(), " tokens, but got shape ", out.sizes());
    const Tensor target = &names == &kLoadNames ? atb_output_or_copy(call, side.rows, out) : out;
    writes.emplace_back(target.narrow(0, 0, std::ssize(slots)), load_rows(pages, slots));
  }
  for (const auto& [out, rows] : writes) out.copy_(rows.view_as(out));
  return results;
}

Results gather_pa_kv_cache(const Call& call) { return gather_into(call, kGatherNames, kAnyCaches); }

Results paged_cache_load_out(const Call& call) { return gather_into(call, kLoadNames, kAtbCaches); }

Results paged_cache_load(const Call& call) {
  check_gather(call, kLoadNames, kAtbCaches);
  TORCH_INTERNAL_ASSERT(call.has_values(), "Its fake kernel is in Python");
  call.require(tagged_nz(call, "key_cache") == false,
               "an NZ cache does not tell the shapes of the results, so pass key and value");
  Results results;
  for (const Side side : {kKeys, kValues}) {
    const Tensor pages = call.tensor(side.cache);
    results.emplace_back(load_rows(pages, gathered_slots(call, kLoadNames, pages)));
  }
  return results;
}

constexpr const char* kCompression = "compress_lens, compress_seq_offsets, seq_lens";

const Operators kCaches{
    {.schema = "atb::_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
               "Tensor(b!) value_cache, Tensor slot_indices) -> ()",
     .run = reshape_and_cache},
    {.schema = "atb::_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor "
               "slot_indices) -> ()",
     .run = reshape_and_cache},
    {.schema = "npu_scatter_pa_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) "
               "value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? "
               "compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> ()",
     .run = scatter_pa_kv_cache,
     .lacks = kCompression},
    {.schema = "npu_scatter_pa_kv_cache_functional(Tensor key, Tensor value, Tensor key_cache, "
               "Tensor value_cache, Tensor slot_mapping, *, Tensor? compress_lens=None, Tensor? "
               "compress_seq_offsets=None, Tensor? seq_lens=None, str? cache_mode='PA_NZ') -> "
               "(Tensor, Tensor)",
     .run = scatter_pa_kv_cache,
     .lacks = kCompression},
    {.schema = "npu_scatter_pa_cache.value(Tensor key, Tensor slot_mapping, *, Tensor? "
               "compress_lens=None, Tensor? compress_seq_offsets=None, Tensor? seq_lens=None, "
               "Tensor(a!) key_cache) -> Tensor(a!)",
     .run = scatter_pa_cache,
     .lacks = kCompression},
    {.schema = "npu_gather_pa_kv_cache(Tensor key_cache, Tensor value_cache, Tensor block_tables, "
               "Tensor seq_lens, Tensor(a!) key, Tensor(b!) value, *, Tensor? seq_offset=None, "
               "bool is_seq_lens_cumsum=False) -> ()",
     .run = gather_pa_kv_cache},
    {.schema = "npu_gather_pa_kv_cache_functional(Tensor key_cache, Tensor value_cache, Tensor "
               "block_tables, Tensor seq_lens, Tensor key, Tensor value, *, Tensor? "
               "seq_offset=None, bool is_seq_lens_cumsum=False) -> (Tensor, Tensor)",
     .run = gather_pa_kv_cache},
    {.schema =
         "atb::npu_paged_cache_load(Tensor key_cache, Tensor value_cache, Tensor block_table, "
         "Tensor context_lens, *, Tensor? seq_starts=None, bool cumsum=False) -> (Tensor, Tensor)",
     .run = paged_cache_load},
    {.schema = "atb::npu_paged_cache_load.out(Tensor key_cache, Tensor value_cache, Tensor "
               "block_table, Tensor context_lens, *, Tensor? seq_starts=None, bool cumsum=False, "
               "Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))",
     .run = paged_cache_load_out},
};

}  // namespace
}  // namespace foothill::npu::paged_caches
