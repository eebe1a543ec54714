#include "torch/ops/attention/inference_call.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <string>

#include "support/integers.h"
#include "torch/device/memory/output_data.h"
#include "torch/ops/attention/masks.h"
#include "torch/ops/attention/problem.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/kernel_call.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::attention::inference {
namespace {

/// What the scales of an integer cache vary with.
enum ScaleMode : std::int64_t {
  kPerChannel = 0,
  kPerToken = 1,
  kPerHead = 2,
  kPerHeadAndToken = 3,
  kPerPagedToken = 4,
  kPerHeadAndPagedToken = 5,
};

/// One call on real tensors.
class InferenceCall {
 public:
  InferenceCall(const Operands& in, const Arguments& arguments, std::int64_t mode)
      : problem(in.queries, in.values, in.query.scalar_type(),
                arguments.any_of({"scale", "scale_value", "softmax_scale"}).real()),
        in_(in),
        arguments_(arguments),
        op_(in.check.op()),
        is_prompt_(std::string_view(op_) == "npu_prompt_flash_attention"),
        decodes_(!in.packed() && in.queries.tokens == 1 && !is_prompt_) {
    problem.packed = in.packed();
    add_items();
    if (in.paged) add_pages();
    add_operands();
    add_scales();
    add_mask(mode);
    add_pse();
  }

  /// Whether some rows of the query belong to no sequence, so that the kernel will not write them.
  bool skips_rows() const {
    return !in_.packed() && std::ranges::any_of(problem.items, [&](const Item& item) {
      return item.queries.count < in_.queries.tokens;
    });
  }

  /// Whether the mask of a single query hides one of its keys from `first` on.
  bool decodes_with_mask_past(std::int64_t first) const {
    if (!decodes_) return false;
    for (std::int64_t i = 0; i < std::ssize(problem.items); ++i) {
      const Rows<const char> mask = problem.mask.rows<const char>(i);
      const Span keys = problem.items[i].keys;
      const std::int64_t begin = larger(first, keys.first);
      const std::int64_t end = keys.first + keys.count;
      for (std::int64_t head = 0; mask.data != nullptr && begin < end && head < mask_heads_;
           ++head) {
        const std::string_view row(mask.data + head * mask.head_stride, end);
        if (row.find_first_not_of('\0', begin) != row.npos) return true;
      }
    }
    return false;
  }

  Problem problem;

 private:
  /// Each item's own length: one for all, or one each.
  std::vector<Span> separate_spans(const Argument& argument, std::int64_t items, std::int64_t most,
                                   const char* holder) const {
    const std::vector<std::int64_t> lengths = arguments_.integers(argument);
    std::vector<Span> spans(items, {0, most});
    if (lengths.empty()) return spans;
    TORCH_CHECK(lengths.size() == 1 || std::ssize(lengths) >= items, op_, ": ", argument.name,
                " must hold one length, or one for each of the ", items, " sequences, but got ",
                lengths.size());
    for (std::int64_t i = 0; i < items; ++i) {
      spans[i].count = lengths[lengths.size() == 1 ? 0 : i];
      TORCH_CHECK(spans[i].count >= 0 && spans[i].count <= most, op_, ": each of ", argument.name,
                  " must be 0 to ", most, ", the tokens that ", holder, " holds, but got ",
                  spans[i].count);
    }
    return spans;
  }

  /// Moves spans to the right, so that they end `padding` tokens before the tensor does.
  void align_right(std::vector<Span>& spans, const Argument& padding, std::int64_t tokens) {
    if (!padding) return;
    in_.check.check_tensor(padding.name, padding.tensor(), {at::kLong});
    TORCH_CHECK(padding.tensor().numel() == 1, op_, ": ", padding.name,
                " must hold one value, but got shape ", padding.tensor().sizes());
    const std::int64_t size = larger(*padding.tensor().const_data_ptr<std::int64_t>(), 0);
    for (Span& span : spans) {
      const bool fits = size <= tokens - span.count;
      TORCH_CHECK(fits || decodes_, op_, ": ", padding.name,
                  " and a length must add up to at most ", tokens, ", but got ", size, " and ",
                  span.count);
      span = fits ? Span{tokens - size - span.count, span.count} : Span{};
    }
    pads_left_ = true;
  }

  void add_items() {
    const Argument query_lengths = arguments_.any_of({"actual_seq_qlen", "actual_seq_lengths"});
    // In npu_incre_flash_attention the last of these names means the keys' lengths.
    const Argument key_lengths =
        arguments_.any_of({"actual_seq_kvlen", "actual_seq_lengths_kv", "actual_seq_lengths"});
    const std::int64_t query_tokens = in_.queries.tokens.expect_int();
    key_tokens_ = in_.values.tokens.expect_int();
    TORCH_CHECK(query_lengths || !in_.packed(), op_, ": the layout ", in_.layout, " needs ",
                query_lengths.name);
    TORCH_CHECK(key_lengths || !(in_.packed() || in_.paged), op_, ": ",
                in_.paged ? "a block_table" : "a layout with a T", " needs ", key_lengths.name);

    std::vector<Span> queries(in_.queries.batch.expect_int(), {0, query_tokens});
    if (in_.packed()) {
      queries = packed_spans(in_.check, query_lengths.name, arguments_.integers(query_lengths),
                             query_tokens, false);
    } else if (!decodes_ && query_lengths) {
      queries = separate_spans(query_lengths, std::ssize(queries), query_tokens, "query");
      align_right(queries, arguments_["query_padding_size"], query_tokens);
    }

    std::vector<Span> keys;
    if (in_.paged) {
      const std::int64_t most = arguments_["block_table"].tensor().size(1) * key_tokens_;
      keys = separate_spans(key_lengths, std::ssize(queries), most, "a row of block_table");
    } else if (in_.packed()) {
      keys = packed_spans(in_.check, key_lengths.name, arguments_.integers(key_lengths),
                          key_tokens_, false);
      TORCH_CHECK(keys.size() == queries.size(), op_, ": ", query_lengths.name, " and ",
                  key_lengths.name, " must have one size, but got ", queries.size(), " and ",
                  keys.size());
    } else {
      keys = separate_spans(key_lengths, std::ssize(queries), key_tokens_, "key");
      if (key_lengths) align_right(keys, arguments_["kv_padding_size"], key_tokens_);
    }

    report_ignored_lengths(query_lengths, key_lengths);
    shared_tokens_ = checked_shared_tokens();
    key_tokens_ += shared_tokens_;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      problem.add_item(queries[i], {keys[i].first, keys[i].count + shared_tokens_});
    }
    query_tokens_ = in_.packed() ? problem.longest(&Item::queries) : query_tokens;
    if (in_.packed() || in_.paged) key_tokens_ = problem.longest(&Item::keys);
  }

  void report_ignored_lengths(const Argument& of_queries, const Argument& of_keys) const {
    const auto is_one = [](std::int64_t length) { return length == 1; };
    if (decodes_ && !of_keys && !std::ranges::all_of(arguments_.integers(of_queries), is_one)) {
      report_argument(op_, c10::str("with one query, the chip ignores ", of_queries.name),
                      c10::str("Give the lengths of the keys as ", of_keys.name, "."));
    }
    const auto needs = [&](const char* name, const Argument& other) {
      if (arguments_[name] && !other) report_ignored(op_, name, c10::str("without ", other.name));
    };
    needs("query_padding_size", of_queries);
    needs("kv_padding_size", of_keys);
    needs("actual_shared_prefix_len", arguments_["key_shared_prefix"]);
  }

  std::int64_t checked_shared_tokens() const {
    if (!arguments_["key_shared_prefix"]) return 0;
    TORCH_CHECK(!pads_left_, op_, ": key_shared_prefix cannot be used with left padding");
    const at::Tensor& prefix = arguments_["key_shared_prefix"].tensor();
    const c10::SymInt tokens =
        extents_of(in_.check, "key_shared_prefix", prefix, in_.layout, in_.values.heads).tokens;
    for (const auto& [name, cache] :
         {std::pair{"key_shared_prefix", "key"}, {"value_shared_prefix", "value"}}) {
      c10::SymDimVector sizes(arguments_[cache].tensor().sym_sizes());
      if (in_.layout.starts_with('B')) sizes[0] = 1;
      sizes[in_.layout.find('S')] = tokens;
      in_.check.check_tensor(name, arguments_[name].tensor(), {in_.value.scalar_type()});
      in_.check.check_shape(name, arguments_[name].tensor(), {sizes});
    }
    return separate_spans(arguments_["actual_shared_prefix_len"], 1, tokens.expect_int(),
                          "key_shared_prefix")[0]
        .count;
  }

  /// Entries past a sequence's length are never read, and may hold anything.
  void add_pages() {
    const at::Tensor& table = arguments_["block_table"].tensor();
    TORCH_CHECK(table.size(0) >= std::ssize(problem.items), op_,
                ": block_table must have a row for ", "each of the ", problem.items.size(),
                " sequences, but got shape ", table.sizes());
    const std::int64_t page_size = problem.attention.page_size = in_.values.tokens.expect_int();
    const std::int64_t pages = in_.values.batch.expect_int();
    const auto entries = table.accessor<const std::int32_t, 2>();
    for (std::int64_t i = 0; i < std::ssize(problem.items); ++i) {
      problem.items[i].first_page = std::ssize(problem.pages);
      for (std::int64_t j = 0; j < ceil_div(problem.items[i].keys.count, page_size); ++j) {
        TORCH_CHECK(entries[i][j] >= 0 && entries[i][j] < pages, op_, ": block_table[", i, "][", j,
                    "] must name one of the cache's ", pages, " blocks, but got ", entries[i][j]);
        problem.pages.push_back(entries[i][j]);
      }
    }
    key_tokens_ = round_up(key_tokens_, page_size);
    if (std::ranges::none_of(std::array{"key", "value", "key_rope"}, [&](const char* name) {
          return arguments_[name] && arguments_[name].tensor().dim() == 5;
        })) {
      return;
    }
    // The rows of an NZ cache lie in pieces. Only the pages in use are copied to join them.
    gathered_pages_ = new_output({std::ssize(problem.pages)}, at::kInt, table);
    std::ranges::copy(problem.pages, output_data<std::int32_t>(gathered_pages_));
    std::iota(problem.pages.begin(), problem.pages.end(), 0);
  }

  at::Tensor pages_in_use(const at::Tensor& cache) const {
    return gathered_pages_.defined() ? cache.index_select(0, gathered_pages_) : cache;
  }

  Grid cache_grid(const char* name, const at::Tensor& shared_prefix = {}) const {
    at::Tensor cache = arguments_[name].tensor();
    if (in_.paged) cache = pages_in_use(cache);
    if (cache.dim() == 5) cache = cache.transpose(2, 3).flatten(3);
    if (shared_prefix.defined()) {
      const auto axis = static_cast<std::int64_t>(in_.layout.find('S'));
      c10::DimVector sizes(cache.sizes());
      sizes[axis] = shared_tokens_;
      cache = at::cat({shared_prefix.slice(axis, 0, shared_tokens_).expand(sizes), cache}, axis);
    }
    return {cache, in_.cache_layout(name, cache), in_.values.heads};
  }

  void add_operands() {
    problem.query = Grid(in_.query, in_.layout, in_.queries.heads);
    problem.key = cache_grid("key", arguments_["key_shared_prefix"].tensor());
    problem.value = cache_grid("value", arguments_["value_shared_prefix"].tensor());
    const c10::ScalarType dtype = in_.value.scalar_type();
    problem.attention.cache_dtype = dtype == at::kInt ? DType::kInt4 : kernel_dtype(dtype);
    if (const Argument rope = arguments_["query_rope"]) {
      problem.query_rope = Grid(rope.tensor(), in_.layout, in_.queries.heads);
      problem.key_rope = cache_grid("key_rope");
      problem.attention.rope_width = kRopeWidth;
    }
    if (const Argument sink = arguments_["learnable_sink"]) {
      sinks_ = sink.tensor().to(at::kFloat).contiguous();
      problem.attention.sinks = sinks_.const_data_ptr<float>();
    }
  }

  /// The scales or offsets of the key or the value, whose heads are `width` wide.
  Grid scale_grid(const char* name, const at::Tensor& given, const Argument& mode,
                  std::int64_t width) const {
    if (!given.defined()) return {};
    in_.check.check_tensor(name, given, {at::kHalf, at::kBFloat16, at::kFloat});
    const at::Tensor values = given.to(at::kFloat);
    const std::int64_t heads = in_.values.heads;
    const std::int64_t items = std::ssize(problem.items);
    switch (mode.integer()) {
      case kPerChannel:
        if (values.numel() == 1) return {values.reshape({1}), "N"};
        TORCH_CHECK(values.numel() == heads * width, op_, ": with ", mode.name, " 0, ", name,
                    " must hold 1 value or ", heads, " by ", width, ", but got shape ",
                    given.sizes());
        return {values.reshape({heads, width}), "ND"};
      case kPerHead:
        in_.check.check_shape(name, values, {{heads}});
        return {values, "N"};
      case kPerToken:
      case kPerHeadAndToken: {
        TORCH_CHECK(in_.paged || !in_.packed(), op_, ": ", mode.name, " ", mode.integer(),
                    " cannot be used in the layout ", in_.layout, " without a block_table");
        const std::int64_t keys = larger(key_tokens_, values.dim() > 0 ? values.size(-1) : 0);
        if (mode.integer() == kPerHeadAndToken) {
          in_.check.check_shape(name, values, {{items, heads, keys}});
          return {values, "BNS"};
        }
        in_.check.check_shape(name, values, {{items, keys}, {1, items, keys}});
        return {values.reshape({items, keys}), "BS"};
      }
      case kPerPagedToken:
      case kPerHeadAndPagedToken: {
        TORCH_CHECK(in_.paged, op_, ": ", mode.name, " ", mode.integer(), " needs a block_table");
        const std::string_view layout = mode.integer() == kPerPagedToken ? "PS" : "PNS";
        in_.check.check_shape(name, values, {sizes_of(in_.values, layout)});
        return {pages_in_use(values), layout};
      }
      default:
        TORCH_CHECK_NOT_IMPLEMENTED(mode.integer() != 6, op_, ": ", mode.name,
                                    " 6 is not implemented");
        TORCH_CHECK(false, op_, ": ", mode.name, " must be 0 to 5, but got ", mode.integer());
    }
  }

  /// `half` picks the key's or the value's part of arguments that hold both.
  CacheGrids cache_scales(const Argument& scale, const Argument& offset, const Argument& mode,
                          std::int64_t width, std::optional<std::int64_t> half = {}) const {
    if (offset) in_.check.check_shape(offset.name, offset.tensor(), {scale.tensor().sym_sizes()});
    const auto part = [&](const Argument& argument) {
      return argument && half ? argument.tensor()[*half] : argument.tensor();
    };
    return {scale_grid(scale.name, part(scale), mode, width),
            scale_grid(offset.name, part(offset), mode, width),
            mode.integer() == kPerChannel && part(scale).numel() > 1};
  }

  void add_scales() {
    const Argument key = arguments_.any_of({"key_antiquant_scale", "dequant_scale_key"});
    const Argument value = arguments_.any_of({"value_antiquant_scale", "dequant_scale_value"});
    const Argument key_offset = arguments_.any_of({"key_antiquant_offset", "dequant_offset_key"});
    const Argument value_offset =
        arguments_.any_of({"value_antiquant_offset", "dequant_offset_value"});
    const Argument both = arguments_["antiquant_scale"];
    const Argument both_offset = arguments_["antiquant_offset"];
    check_both_or_neither(in_.check, key, value);
    check_both_or_neither(in_.check, key_offset, value_offset);
    if (key_offset) check_both_or_neither(in_.check, key_offset, key);
    if (both_offset) check_both_or_neither(in_.check, both_offset, both);
    const bool scaled = key || both;
    TORCH_CHECK(scaled != in_.value.is_floating_point(), op_,
                ": key and value need scales if they hold ", "integers, and only then, but got ",
                dtype_name(in_.value.scalar_type()), scaled ? " with " : " without scales",
                key    ? key.name
                : both ? both.name
                       : "");
    if (key) {
      if (both) report_ignored(op_, both.name, c10::str("beside ", key.name));
      const Argument key_mode = arguments_.any_of({"key_antiquant_mode", "key_quant_mode"});
      const Argument value_mode = arguments_.any_of({"value_antiquant_mode", "value_quant_mode"});
      TORCH_CHECK(key_mode.integer() == value_mode.integer() ||
                      (key_mode.integer() == kPerChannel && value_mode.integer() == kPerToken),
                  op_, ": ", key_mode.name, " and ", value_mode.name,
                  " must be equal, or 0 and 1, but got ", key_mode.integer(), " and ",
                  value_mode.integer());
      problem.key_scales = cache_scales(key, key_offset, key_mode, in_.queries.width);
      problem.value_scales = cache_scales(value, value_offset, value_mode, in_.values.width);
    } else if (both) {
      const Argument mode = arguments_["antiquant_mode"];
      TORCH_CHECK(mode.integer() == kPerChannel || mode.integer() == kPerToken, op_,
                  ": antiquant_mode must be 0 or 1, but got ", mode.integer());
      TORCH_CHECK(both.tensor().dim() > 0 && both.tensor().size(0) == 2, op_, ": antiquant_scale ",
                  "must have a first dimension of 2, for key and value, but got shape ",
                  both.tensor().sizes());
      problem.key_scales = cache_scales(both, both_offset, mode, in_.queries.width, 0);
      problem.value_scales = cache_scales(both, both_offset, mode, in_.values.width, 1);
    }
  }

  /// A mask or a bias, which may have more rows and columns than are needed.
  Grid score_grid(const char* name, const at::Tensor& tensor, std::string_view layout,
                  std::int64_t heads) const {
    const Extents extents = extents_of(in_.check, name, tensor, layout, heads);
    const std::int64_t items = std::ssize(problem.items);
    TORCH_CHECK((extents.batch == 1 || extents.batch == items) && extents.tokens >= query_tokens_ &&
                    extents.width >= key_tokens_,
                op_, ": read as ", layout, ", ", name, " must cover 1 or ", items, " sequences of ",
                query_tokens_, " queries and ", key_tokens_, " keys, but got shape ",
                tensor.sizes());
    return {tensor, layout};
  }

  void add_mask(std::int64_t mode) {
    const at::Tensor& mask = arguments_["atten_mask"].tensor();
    // Upstream's decode kernel knows no sparse modes.
    const bool ignores_mode = decodes_ && !arguments_["query_rope"];
    const Window window{arguments_["pre_tokens"].integer(kUnbounded),
                        arguments_["next_tokens"].integer(kUnbounded)};
    if (ignores_mode) report_ignored_band(op_, problem, mode, window, "with one query");
    if (!mask.defined()) {
      TORCH_CHECK(mode == kMaskInBand || ignores_mode, op_, ": sparse_mode ", mode,
                  " needs an atten_mask");
      // The prompt operator's next_tokens is 0 by default, so that says nothing of what was meant.
      const bool is_default = window.after == 0 && is_prompt_;
      report_ignored_band(op_, problem, kMaskInBand,
                          {window.before, is_default ? kUnbounded : window.after},
                          "without an atten_mask");
      return;
    }
    if (mode == kTree) return add_tree_mask(mask);
    const bool looks_compressed = mask.dim() >= 2 && mask.size(-2) == kCompressedSide;
    if (mode >= kCausalFromStart && (!ignores_mode || looks_compressed)) {
      check_compressed_mask(in_.check, mask, mode);
    } else {
      in_.check.check_rank("atten_mask", mask, 2, 4);
      const std::string_view layout = mask.dim() == 4   ? "BNSD"
                                      : mask.dim() == 3 ? "BSD"
                                      : decodes_        ? "BD"
                                                        : "SD";
      const bool has_one_query = !in_.packed() && in_.queries.tokens == 1;
      if (has_one_query && mask.dim() == 4 && mask.size(1) > 1) mask_heads_ = in_.queries.heads;
      problem.mask = score_grid("atten_mask", mask, layout, mask_heads_);
      const bool by_sequence =
          mask.dim() == 2 && mask.size(0) > 1 && in_.queries.batch == mask.size(0);
      if (has_one_query && is_prompt_ && (mask_heads_ > 1 || by_sequence)) {
        report_argument(op_,
                        c10::str("the chip takes an atten_mask of shape ", mask.sizes(),
                                 " by head or by sequence only in its decoding operators"),
                        "Give atten_mask the shape [batch, 1, 1, keys].");
      }
    }
    if (ignores_mode || (mode == kMaskInBand && pads_left_)) return;
    for (Item& item : problem.items)
      item.band = band_of(in_.check, mode, window, item.queries, item.keys);
    if (mode == kMaskInBand) report_mask_beyond_band(op_, problem);
  }

  /// The queries are the last keys. The mask says which of each other they see; all see the rest.
  void add_tree_mask(const at::Tensor& mask) {
    const std::int64_t items = std::ssize(problem.items);
    std::int64_t total = 0;
    for (const Item& item : problem.items) {
      TORCH_CHECK(item.queries.count <= item.keys.count, op_,
                  ": sparse_mode 9 needs at least as many keys ", "as queries, but got ",
                  item.keys.count, " and ", item.queries.count);
      total += item.queries.count * item.queries.count;
    }
    in_.check.check_shape("atten_mask", mask,
                          {in_.packed() ? c10::SymDimVector{total}
                                        : c10::SymDimVector{items, query_tokens_, query_tokens_}});
    const at::Tensor whole =
        new_output({items, query_tokens_, key_tokens_}, mask.scalar_type(), mask).zero_();
    std::int64_t first = 0;
    for (std::int64_t i = 0; i < items; ++i) {
      const std::int64_t n = problem.items[i].queries.count;
      const at::Tensor tree = in_.packed() ? mask.narrow(0, first, n * n).reshape({n, n})
                                           : mask[i].narrow(0, 0, n).narrow(1, 0, n);
      whole[i].narrow(0, 0, n).narrow(1, problem.items[i].keys.count - n, n).copy_(tree);
      first += n * n;
    }
    problem.mask = Grid(whole, "BSD");
  }

  void add_pse() {
    if (const Argument pse = arguments_["pse_shift"]) {
      problem.bias = score_grid(pse.name, pse.tensor(), "BNSD", in_.queries.heads);
    }
  }

  const Operands& in_;
  const Arguments& arguments_;
  const char* op_;
  bool is_prompt_;
  /// The chip runs its decode kernel, which the prompt operator never does.
  bool decodes_;
  bool pads_left_ = false;
  std::int64_t shared_tokens_ = 0;
  std::int64_t mask_heads_ = 1;
  // What a mask must cover.
  std::int64_t query_tokens_ = 0;
  std::int64_t key_tokens_ = 0;
  at::Tensor gathered_pages_;
  at::Tensor sinks_;
};

void quantize(const Operands& in, const Arguments& arguments, const at::Tensor& from,
              const at::Tensor& to) {
  const auto broadcast = [&](const at::Tensor& factor) {
    const Extents channels{1, in.queries.heads, 1, in.values.width};
    return factor.numel() == 1 ? factor.reshape({1})
                               : factor.reshape_symint(sizes_of(channels, in.out_layout));
  };
  from.mul_(broadcast(in.out_scale.tensor()));
  if (const Argument offset = arguments.any_of({"quant_offset2", "quant_offset_out"}))
    from.add_(broadcast(offset.tensor()));
  to.copy_(to_int8(from));
}

/// What upstream's documents allow or leave unenforced, and yet has failed on a chip.
void report_hazards(const InferenceCall& call, const Arguments& arguments) {
  const std::string_view op = arguments.op();
  if (!op.starts_with("npu_fused_infer") || !finds_hazards()) return;
  for (const char* name : {"key", "value", "key_rope"}) {
    if (!arguments[name] || arguments[name].tensor().is_contiguous()) continue;
    report_argument(op, c10::str(name, " is not contiguous, which CANN refuses from 9.1 on"),
                    "InferenceCall contiguous() on key, value and key_rope.");
    break;
  }
  constexpr std::int64_t kMaskedKeys = 512;
  if (call.decodes_with_mask_past(kMaskedKeys)) {
    report_argument(
        op,
        c10::str("with one query, a chip has been reported to ignore atten_mask past key ",
                 kMaskedKeys),
        "Give the lengths of the keys instead, or a pse_shift with a row for each head.");
  }
}

}  // namespace

Results infer(const Operands& in, const Arguments& arguments, std::int64_t mode) {
  check_options(in, arguments);
  Results results = in.new_results();
  if (in.query.is_meta() || in.query.numel() == 0) return results;

  InferenceCall call(in, arguments, mode);
  report_hazards(call, arguments);
  Problem& problem = call.problem;
  const at::Tensor& lse = results[1].toTensor();
  const at::Tensor out =
      in.out_scale ? new_output(in.out_sizes(), at::kFloat, in.query) : results[0].toTensor();
  const at::Tensor sum =
      in.wants_lse ? new_output(in.lse_sizes(), at::kFloat, in.query) : at::Tensor();
  problem.out = Grid(out, in.out_layout, in.queries.heads);
  problem.attention.out_dtype = kernel_dtype(out.scalar_type());
  if (call.skips_rows()) out.zero_();
  if (in.wants_lse) {
    problem.max = Grid(lse.zero_(), in.lse_layout());
    problem.sum = Grid(sum.zero_(), in.lse_layout());
  }
  problem.forward();
  if (in.wants_lse) into_log_sum_exp(lse, sum);
  if (in.out_scale) quantize(in, arguments, out, results[0].toTensor());
  return results;
}

}  // namespace foothill::npu::attention::inference
