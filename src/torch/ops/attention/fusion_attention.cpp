// The training operators: npu_fusion_attention, its gradient, their _v3 forms and dropout masks.

#include <algorithm>
#include <cctype>
#include <cmath>
#include <string>

#include "support/integers.h"
#include "torch/device/hazards/hazards.h"
#include "torch/device/memory/output_data.h"
#include "torch/device/runtime/generator.h"
#include "torch/ops/attention/arguments.h"
#include "torch/ops/attention/masks.h"
#include "torch/ops/attention/problem.h"
#include "torch/ops/core/argument_hazards.h"
#include "torch/ops/core/call.h"
#include "torch/ops/core/catalogue.h"
#include "torch/ops/core/kernel_call.h"

namespace foothill::npu::attention::fusion {
namespace {

constexpr std::int64_t kMostHeads = 256;
constexpr std::int64_t kMostWidth = 768;
constexpr std::int64_t kMostTokens = std::int64_t{1} << 20;
constexpr std::int64_t kAlibiRows = 1024;

/// The query, key and value of a call, checked against each other.
struct Operands {
  explicit Operands(const Arguments& arguments);

  bool packed() const { return layout == "TND"; }
  std::string_view statistics_layout() const { return packed() ? "TND" : "BNSD"; }
  c10::SymDimVector out_sizes() const {
    return sizes_of({queries.batch, queries.heads, queries.tokens, values.width}, layout);
  }
  c10::SymDimVector statistics_sizes() const {
    return sizes_of({queries.batch, queries.heads, queries.tokens, kRepeats}, statistics_layout());
  }

  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  Call check;
  std::string layout;
  Extents queries;
  Extents values;
};

Operands::Operands(const Arguments& arguments)
    : query(arguments["query"].tensor()),
      key(arguments.required("key")),
      value(arguments.required("value")),
      check(arguments.op(), "query", query),
      layout(arguments["input_layout"].text()) {
  const char* op = check.op();
  const std::int64_t heads = arguments["head_num"].integer();
  TORCH_CHECK(heads > 0, op, ": head_num must > 0, but got ", heads);
  TORCH_CHECK(heads <= kMostHeads, op, ": head_num must be at most ", kMostHeads, ", but got ",
              heads);
  check.check_tensor("query", query, {at::kHalf, at::kBFloat16, at::kFloat});
  for (const char* name : {"query", "key", "value"}) {
    const at::Tensor& tensor = arguments[name].tensor();
    TORCH_CHECK(tensor.dim() == 3 || tensor.dim() == 4, op, ": The shapes of the input ", name,
                " should be 3 or 4 dimensional, but got ", tensor.dim(), "-dimensional");
    check.check_tensor(name, tensor, {query.scalar_type()});
  }
  for (char& c : layout) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  TORCH_CHECK(
      layout == "BSH" || layout == "SBH" || layout == "BNSD" || layout == "BSND" || packed(), op,
      ": The input_layout should be BSH/SBH/BNSD/BSND/TND(case-insensitive), but got ",
      arguments["input_layout"].text());

  queries = extents_of(check, "query", query, layout, heads);
  TORCH_CHECK(queries.width >= 1 && queries.width <= kMostWidth, op,
              ": a head of query must be 1 to ", kMostWidth, " wide, but got ", queries.width);
  check.check_rank("key", key, query.dim(), query.dim());
  const c10::SymInt key_heads = layout.ends_with('H')
                                    ? key.sym_size(-1) / queries.width
                                    : key.sym_size(static_cast<std::int64_t>(layout.find('N')));
  TORCH_CHECK(key_heads > 0 && heads % key_heads == 0, op, ": the number of key heads must divide ",
              "head_num, ", heads, ", but key has shape ", key.sym_sizes(), ", which holds ",
              key_heads);
  values = extents_of(check, "value", value, layout, key_heads.guard_int(__FILE__, __LINE__));
  TORCH_CHECK(values.batch == queries.batch, op, ": query and value must have one batch size, but ",
              "got shapes ", query.sym_sizes(), " and ", value.sym_sizes());
  check.check_shape("key", key,
                    {sizes_of({values.batch, values.heads, values.tokens, queries.width}, layout)});
  TORCH_CHECK(values.width >= 1 && values.width <= queries.width, op, ": a head of value must be ",
              "1 to ", queries.width, " wide, as one of key is, but got ", values.width);
}

bool reads_mask(std::int64_t mode) {
  return mode == kMaskInBand || mode == kMaskAlone || mode == kPrefix;
}

/// Whether pse holds only the last rows of an ALiBi bias.
bool is_compressed(const Operands& in, const at::Tensor& pse) {
  return pse.dim() == 4 && pse.sym_size(2) == kAlibiRows &&
         (in.packed() || in.queries.tokens > kAlibiRows);
}

void check_mask(const Operands& in, const at::Tensor& mask, std::int64_t mode) {
  in.check.check_tensor("atten_mask", mask, {at::kBool, at::kByte});
  if (!mask.defined()) return;
  if (!reads_mask(mode)) return check_compressed_mask(in.check, mask, mode);
  if (in.packed()) return in.check.check_rank("atten_mask", mask, 2, 2);
  const auto& [batch, heads, rows, width] = in.queries;
  const c10::SymInt& keys = in.values.tokens;
  if (mode == kPrefix) {
    return in.check.check_shape("atten_mask", mask,
                                {{batch, 1, rows, keys}, {batch, heads, rows, keys}});
  }
  in.check.check_shape(
      "atten_mask", mask,
      {{rows, keys}, {1, 1, rows, keys}, {batch, 1, rows, keys}, {batch, heads, rows, keys}});
}

void check_pse(const Operands& in, const at::Tensor& pse, std::int64_t mode) {
  in.check.check_tensor("pse", pse, {in.query.scalar_type()});
  if (!pse.defined()) return;
  in.check.require(mode != kLastIsBand && mode != kFirstIsBand,
                   "pse cannot be used with sparse_mode ", mode);
  if (is_compressed(in, pse)) return;
  in.check.require(!in.packed(), "in the layout TND, pse must be the last ", kAlibiRows,
                   " rows of an ALiBi bias, but got shape ", pse.sym_sizes());
  const auto& [batch, heads, rows, width] = in.queries;
  const c10::SymInt& keys = in.values.tokens;
  in.check.check_shape(
      "pse", pse, {{batch, heads, rows, keys}, {batch, heads, 1, keys}, {1, heads, rows, keys}});
}

/// All that can be checked without reading a tensor or a list of lengths.
void check_options(const Operands& in, const Arguments& arguments) {
  const char* op = in.check.op();
  arguments.refuse({"padding_mask"});
  TORCH_CHECK(!std::string_view(op).ends_with("_v3") || !is_chip(Generation::k950), op,
              " is not supported on Ascend950. Use npu_fusion_attention");
  const double keep = arguments["keep_prob"].real();
  TORCH_CHECK(keep > 0 && keep <= 1, op,
              ": The keep_prob value must be in range of (0, 1], but got ", keep);
  const std::string_view softmax_layout = arguments["softmax_layout"].text();
  TORCH_CHECK(softmax_layout.empty() || softmax_layout == "TND", op,
              ": only supported softmax_layout=TND, but got ", softmax_layout);
  TORCH_CHECK(softmax_layout.empty() || in.packed(), op,
              ": softmax_layout=TND only supported when input_layout_str=TND, but got ", in.layout);
  const std::int64_t mode = arguments["sparse_mode"].integer();
  if (in.packed()) {
    TORCH_CHECK(mode >= 0 && mode <= kFirstIsBand && mode != kPrefix, op,
                ": The sparse_mode value must be in range of [0,5) or (5,8], but got ", mode);
  } else {
    TORCH_CHECK(mode >= 0 && mode <= kCompressedPrefix, op,
                ": The sparse_mode value must be in range of [0,6], but got ", mode);
  }
  check_mask(in, arguments["atten_mask"].tensor(), mode);
  check_pse(in, arguments["pse"].tensor(), mode);
  in.check.check_tensor("sink", arguments["sink"].tensor(), {at::kFloat});
  in.check.check_shape("sink", arguments["sink"].tensor(), {{in.queries.heads}});
  in.check.check_tensor("dropout_mask", arguments["dropout_mask"].tensor(), {at::kByte});
}

/// One call on real tensors, as far as the forward and backward passes agree.
class FusionCall {
 public:
  FusionCall(const Operands& in, const Arguments& arguments)
      : problem(in.queries, in.values, in.query.scalar_type(),
                arguments.any_of({"scale", "scale_value"}).real()),
        in_(in),
        arguments_(arguments) {
    add_items();
    add_mask();
    add_pse();
    add_dropout();
    problem.query = query_grid(in.query);
    problem.key = key_grid(in.key);
    problem.value = key_grid(in.value);
    if (const Argument sink = arguments["sink"]) {
      sinks_ = sink.tensor().contiguous();
      problem.attention.sinks = sinks_.const_data_ptr<float>();
    }
  }

  Grid query_grid(const at::Tensor& tensor) const {
    return {tensor, in_.layout, in_.queries.heads};
  }
  Grid key_grid(const at::Tensor& tensor) const { return {tensor, in_.layout, in_.values.heads}; }
  Grid pse_grid(const at::Tensor& tensor) const {
    if (!tensor.defined()) return {};
    const Grid grid(tensor, "BNSD");
    return is_compressed(in_, tensor) ? grid.from_last_row() : grid;
  }

  /// `max` and `sum` must be contiguous.
  void set_results(const at::Tensor& out, const at::Tensor& max, const at::Tensor& sum) {
    problem.out = query_grid(out);
    problem.max = Grid(max, in_.statistics_layout());
    problem.sum = Grid(sum, in_.statistics_layout());
    if (in_.packed() && arguments_["softmax_layout"].text().empty()) problem.block_step = kRepeats;
  }

  /// Whether the last tokens belong to no sequence, so that the kernel will not write their rows.
  bool drops_tokens() const {
    if (!in_.packed()) return false;
    const Item& last = problem.items.back();
    return last.queries.first + last.queries.count < in_.queries.tokens ||
           last.keys.first + last.keys.count < in_.values.tokens;
  }

  /// For the forward pass alone, since the backward pass gets the same arguments.
  void report_hazards() const {
    // npu_fusion_attention_v2 passes its caller's arguments on.
    constexpr const char* kV2 = "npu_fusion_attention_v2";
    const bool in_v2 =
        CompositeScope::current() != nullptr && std::string_view(CompositeScope::current()) == kV2;
    const char* op = in_v2 ? kV2 : in_.check.op();
    const std::int64_t mode = arguments_["sparse_mode"].integer();
    if (!arguments_["atten_mask"]) {
      report_ignored_band(op, problem, mode, window(), "without an atten_mask");
    } else if (mode == kMaskInBand) {
      report_mask_beyond_band(op, problem);
    }
    if (arguments_["prefix"] && mode != kPrefix && mode != kCompressedPrefix) {
      report_ignored(op, "prefix", "unless sparse_mode is 5 or 6");
    }
    const bool drops = problem.attention.dropout.keep < 1;
    if (arguments_["dropout_mask"]) {
      if (!drops) report_ignored(op, "dropout_mask", "when keep_prob is 1");
    } else if (drops &&
               (arguments_["seed"].integer() != 0 || arguments_["offset"].integer() != 0)) {
      report_argument(op, "without a dropout_mask, the chip ignores seed and offset",
                      "Seed the device's generator, or pass a dropout_mask.");
    }
  }

  Problem problem;

 private:
  Window window() const {
    return {arguments_["pre_tockens"].integer(), arguments_["next_tockens"].integer()};
  }

  void add_items() {
    const char* op = in_.check.op();
    const auto query_ends = arguments_.integers(arguments_["actual_seq_qlen"]);
    const auto key_ends = arguments_.integers(arguments_["actual_seq_kvlen"]);
    const std::int64_t queries = in_.queries.tokens.expect_int();
    const std::int64_t keys = in_.values.tokens.expect_int();
    TORCH_CHECK(larger(queries, keys) <= kMostTokens, op, ": query and key must have at most ",
                kMostTokens, " tokens, but got ", queries, " and ", keys);
    problem.packed = in_.packed();
    if (!in_.packed()) {
      TORCH_CHECK(query_ends.empty() && key_ends.empty(), op,
                  ": actual_seq_qlen and actual_seq_kvlen need the layout TND, but got ",
                  in_.layout);
      for (std::int64_t i = 0; i < in_.queries.batch; ++i)
        problem.add_item({0, queries}, {0, keys});
      return;
    }
    TORCH_CHECK(
        !query_ends.empty() && query_ends.size() == key_ends.size(), op,
        ": the size of actual_seq_qlen and actual_seq_kvlen must be the same and cannot be ",
        "empty, but got ", query_ends.size(), " and ", key_ends.size());
    const auto of_queries = packed_spans(in_.check, "actual_seq_qlen", query_ends, queries, true);
    const auto of_keys = packed_spans(in_.check, "actual_seq_kvlen", key_ends, keys, true);
    for (std::size_t i = 0; i < of_keys.size(); ++i) problem.add_item(of_queries[i], of_keys[i]);
  }

  /// Without a mask, upstream ignores the mode and the window.
  void add_mask() {
    const at::Tensor& mask = arguments_["atten_mask"].tensor();
    if (!mask.defined()) return;
    const std::int64_t mode = arguments_["sparse_mode"].integer();
    if (reads_mask(mode)) {
      if (in_.packed()) {
        in_.check.check_shape("atten_mask", mask,
                              {{problem.longest(&Item::queries), problem.longest(&Item::keys)}});
      }
      problem.mask = Grid(mask, mask.dim() == 2 ? "SD" : "BNSD");
    }
    const Window limits = window();
    const auto set_band = [&](Item& item, std::int64_t simple_mode) {
      item.band = band_of(in_.check, simple_mode, limits, item.queries, item.keys);
    };
    const std::int64_t usual = mode == kFirstIsBand  ? kCausalFromStart
                               : mode > kBandFromEnd ? kCausalFromEnd
                                                     : mode;
    Item* banded = nullptr;
    for (Item& item : problem.items) {
      set_band(item, usual);
      const bool takes_band = mode == kLastIsBand || (mode == kFirstIsBand && banded == nullptr);
      if (takes_band && item.queries.count > 0) banded = &item;
    }
    if (banded != nullptr) set_band(*banded, kBandFromEnd);
    if (mode == kPrefix || mode == kCompressedPrefix) add_prefixes();
  }

  void add_prefixes() {
    const char* op = in_.check.op();
    const std::vector<std::int64_t> prefixes = arguments_.integers(arguments_["prefix"]);
    TORCH_CHECK(prefixes.size() == problem.items.size(), op, ": sparse_mode 5 and 6 need a prefix ",
                "for each of the ", problem.items.size(), " sequences, but got ", prefixes.size());
    for (std::size_t i = 0; i < prefixes.size(); ++i) {
      Item& item = problem.items[i];
      TORCH_CHECK(prefixes[i] >= 0 && prefixes[i] <= item.keys.count, op, ": prefix[", i,
                  "] must be 0 to the number of keys, ", item.keys.count, ", but got ",
                  prefixes[i]);
      item.band.prefix = prefixes[i];
    }
  }

  void add_pse() {
    const at::Tensor& pse = arguments_["pse"].tensor();
    if (pse.defined() && is_compressed(in_, pse)) {
      const std::int64_t heads = in_.queries.heads;
      const std::int64_t keys = problem.longest(&Item::keys);
      in_.check.check_shape(
          "a compressed pse", pse,
          {{std::ssize(problem.items), heads, kAlibiRows, keys}, {1, heads, kAlibiRows, keys}});
      // Its last row says nothing of the keys after a query.
      const auto is_causal = [](const Item& item) {
        const bool sees_ahead = item.band.end > 1 && item.keys.count > 1;
        return item.queries.count == item.keys.count && !sees_ahead && item.band.prefix == 0;
      };
      in_.check.require(
          std::ranges::all_of(problem.items, is_causal),
          "a compressed pse needs as many queries as keys and a causal atten_mask, with ",
          "sparse_mode 2 or 3, or 0 and next_tockens=0");
    }
    problem.bias = pse_grid(pse);
    problem.attention.bias_scale = problem.attention.scale;
  }

  void add_dropout() {
    Dropout& dropout = problem.attention.dropout;
    dropout.keep = static_cast<float>(arguments_["keep_prob"].real());
    const at::Tensor& bits = arguments_["dropout_mask"].tensor();
    if (!bits.defined() || dropout.keep == 1) return;
    TORCH_CHECK(bits.numel() >= ceil_div(problem.scores, 8), in_.check.op(),
                ": dropout_mask must hold a bit for each of the ", problem.scores,
                " scores, but got shape ", bits.sizes());
    dropout_bits_ = bits.contiguous();
    dropout.bits = dropout_bits_.const_data_ptr<std::uint8_t>();
  }

  const Operands& in_;
  const Arguments& arguments_;
  at::Tensor sinks_;
  at::Tensor dropout_bits_;
};

void repeat_statistics(const at::Tensor& statistics) {
  float* const first = output_data<float>(statistics);
  for (float *row = first, *end = first + statistics.numel(); row != end; row += kRepeats) {
    std::fill_n(row, kRepeats, float{*row});
  }
}

Results new_results(const Operands& in) {
  return {new_output(in.out_sizes(), in.query.scalar_type(), in.query),
          new_output(in.statistics_sizes(), at::kFloat, in.query),
          new_output(in.statistics_sizes(), at::kFloat, in.query)};
}

Results infer_output(const Arguments& arguments) { return new_results(Operands(arguments)); }

Results forward(const Arguments& arguments) {
  const Operands in(arguments);
  check_options(in, arguments);
  Results results = new_results(in);
  std::int64_t seed = arguments["seed"].integer();
  std::int64_t offset = arguments["offset"].integer();
  std::int64_t scores = 0;  // Upstream too leaves it 0 on meta tensors.
  if (!in.query.is_meta()) {
    FusionCall call(in, arguments);
    call.report_hazards();
    Dropout& dropout = call.problem.attention.dropout;
    if (dropout.keep < 1 && !arguments["dropout_mask"]) {
      const RandomStream stream = next_stream(std::nullopt, in.query.device());
      seed = static_cast<std::int64_t>(dropout.seed = stream.seed);
      offset = static_cast<std::int64_t>(dropout.offset = stream.offset);
    }
    if (call.drops_tokens()) {
      for (const c10::IValue& result : results) result.toTensor().zero_();
    }
    call.set_results(results[0].toTensor(), results[1].toTensor(), results[2].toTensor());
    call.problem.forward();
    repeat_statistics(results[1].toTensor());
    repeat_statistics(results[2].toTensor());
    scores = call.problem.scores;
  }
  results.insert(results.end(),
                 {new_output({0}, in.query.scalar_type(), in.query), seed, offset, scores});
  return results;
}

/// The seed and the offset are tensors on the device, so that graphs can carry them.
Results forward_v3(const Arguments& arguments) {
  Results results = forward(arguments);
  results.pop_back();
  for (c10::IValue& result : std::span(results).last(2)) {
    at::Tensor number = new_output({1}, at::kLong, arguments["query"].tensor());
    if (!number.is_meta()) *output_data<std::int64_t>(number) = result.toInt();
    result = std::move(number);
  }
  return results;
}

/// A seed or an offset: an integer, or a tensor of one on the CPU or an npu.
std::uint64_t random_state(const Call& check, const Argument& argument) {
  if (argument.value.isInt()) return argument.integer();
  const at::Tensor& tensor = argument.tensor();
  check.require(tensor.defined() && tensor.numel() == 1 && tensor.layout() == at::kStrided &&
                    (tensor.is_cpu() || tensor.is_privateuseone()) &&
                    (tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt),
                "with dropout, ", argument.name,
                " must be the tensor of one integer that the forward pass returned");
  // item() would be refused while a graph is captured.
  return tensor.scalar_type() == at::kLong ? *tensor.const_data_ptr<std::int64_t>()
                                           : *tensor.const_data_ptr<std::int32_t>();
}

/// A sink is a key whose value is 0: its score's gradient is `-weight * dot(dy, out)`.
void write_sink_gradient(const Operands& in, const Problem& problem, const at::Tensor& dy,
                         const at::Tensor& out, const at::Tensor& gradient) {
  at::Tensor products = dy.to(at::kFloat).mul(out.to(at::kFloat));
  std::string layout = in.layout.substr(0, in.layout.size() - 1);
  if (in.layout.ends_with('H')) {
    products = products.unflatten(-1, {in.queries.heads, in.values.width});
    layout += 'N';
  }
  const Grid dots(products.sum(-1), layout);
  std::vector<double> sums(in.queries.heads);
  for (std::int64_t index = 0; index < std::ssize(problem.items); ++index) {
    const Sequence sequence = problem.sequence(index);
    const Rows<float> dot = dots.rows<float>(index, problem.items[index].queries.first);
    for (std::int64_t head = 0; head < in.queries.heads; ++head) {
      for (std::int64_t i = 0; i < sequence.queries; ++i) {
        const auto at = [&](const Rows<float>& rows) -> double {
          return rows.data[head * rows.head_stride + i * rows.token_stride];
        };
        if (at(sequence.sum) == 0) continue;
        sums[head] -=
            std::exp(problem.attention.sinks[head] - at(sequence.max)) / at(sequence.sum) * at(dot);
      }
    }
  }
  std::ranges::copy(sums, output_data<float>(gradient));
}

Results new_gradients(const Arguments& arguments) {
  const at::Tensor& query = arguments["query"].tensor();
  const Call check(arguments.op(), "query", query);
  const auto like = [&](const char* name) {
    const at::Tensor& tensor = arguments[name].tensor();
    if (tensor.defined()) return new_output(tensor.sym_sizes(), tensor.scalar_type(), query);
    return new_output({0}, std::string_view(name) == "sink" ? at::kFloat : query.scalar_type(),
                      query);
  };
  const bool skips_pse = arguments["skip_pse"].flag();
  return {like("query"), like("key"), like("value"), skips_pse ? at::Tensor() : like("pse"),
          like("sink")};
}

Results backward(const Arguments& arguments) {
  const Operands in(arguments);
  check_options(in, arguments);
  const at::Tensor& dy = arguments.required("dy", in.check, in.query.scalar_type(), in.out_sizes());
  const at::Tensor& out =
      arguments.required("attention_in", in.check, in.query.scalar_type(), in.out_sizes());
  const at::Tensor& max =
      arguments.required("softmax_max", in.check, at::kFloat, in.statistics_sizes());
  const at::Tensor& sum =
      arguments.required("softmax_sum", in.check, at::kFloat, in.statistics_sizes());
  Results results = new_gradients(arguments);
  if (!arguments["pse"]) results[3] = at::Tensor();
  if (in.query.is_meta()) return results;

  FusionCall call(in, arguments);
  Dropout& dropout = call.problem.attention.dropout;
  if (dropout.keep < 1) {
    dropout.seed = random_state(in.check, arguments["seed"]);
    dropout.offset = random_state(in.check, arguments["offset"]);
  }
  call.set_results(out, max.contiguous(), sum.contiguous());
  if (call.drops_tokens()) {
    for (const c10::IValue& result : std::span(results).first(3)) result.toTensor().zero_();
  }
  const at::Tensor& of_pse = results[3].toTensor();
  const at::Tensor pse_sums =
      of_pse.defined() ? new_output(of_pse.sym_sizes(), at::kFloat, dy).zero_() : of_pse;
  call.problem.backward({call.query_grid(dy), call.query_grid(results[0].toTensor()),
                         call.key_grid(results[1].toTensor()), call.key_grid(results[2].toTensor()),
                         call.pse_grid(pse_sums)},
                        dy);
  if (of_pse.defined()) of_pse.copy_(pse_sums);
  if (arguments["sink"]) write_sink_gradient(in, call.problem, dy, out, results[4].toTensor());
  return results;
}

Results dropout_gen_mask(const Arguments& arguments) {
  const at::Tensor& self = arguments["self"].tensor();
  const Call check(arguments.op(), "self", self);
  const double p = arguments["p"].real();
  check.require(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  const std::vector<std::int64_t> sizes = arguments.integers(arguments["size"]);
  std::int64_t bits = 1;
  for (const std::int64_t size : sizes) {
    TORCH_CHECK(size >= 0 && !__builtin_mul_overflow(bits, size, &bits) && bits < kUnbounded * 8,
                check.op(), ": size must be the shape of a tensor, but got ",
                c10::IntArrayRef(sizes));
  }
  at::Tensor mask = new_output({round_up(bits, 128) / 8}, at::kByte, self);
  if (mask.is_meta()) return {mask};
  const Dropout dropout{static_cast<float>(1 - p), random_state(check, arguments["seed"]),
                        random_state(check, arguments["offset"])};
  auto* const bytes = output_data<std::uint8_t>(mask);
  const std::int64_t used = ceil_div(bits, 8);
  write_dropout_bits(dropout, bytes, used, kernel_context());
  std::fill(bytes + used, bytes + mask.numel(), 0);
  return {mask};
}

/// The arguments of the forward operators, whose forms differ in the types of their lists.
std::string forward_arguments(const char* prefix, const char* lengths) {
  return c10::str(
      "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
      "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
      "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, ",
      prefix, "? prefix=None, ", lengths, "? actual_seq_qlen=None, ", lengths,
      "? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
      "str softmax_layout=\"\", Tensor? sink=None");
}

std::string backward_arguments(const char* random, const char* prefix, const char* lengths) {
  return c10::str(
      "(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, str input_layout, *, "
      "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
      "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
      "Tensor? attention_in=None, float scale_value=1., float keep_prob=1., "
      "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, ",
      random, ", ", prefix, "? prefix=None, ", lengths, "? actual_seq_qlen=None, ", lengths,
      "? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False, "
      "str softmax_layout=\"\", Tensor? sink=None");
}

constexpr const char* kRandomIntegers = "int seed=0, int offset=0, int numels=0";
constexpr const char* kRandomTensors = "Tensor? seed=None, Tensor? offset=None";
constexpr const char* kFiveTensors = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
constexpr const char* kSixTensors = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)";

const Entries kEntries{
    {.name = "npu::npu_fusion_attention", .lacks = "padding_mask"},
    {.name = "npu::npu_fusion_attention_grad", .lacks = "padding_mask"},
    {.name = "npu::npu_fusion_attention_v3", .lacks = "padding_mask"},
    {.name = "npu::npu_fusion_attention_grad_v3", .lacks = "padding_mask"},
    {.name = "npu::_npu_fusion_attention_v3_get_max_workspace", .tuned = false},
    {.name = "npu::_npu_fusion_attention_v3_infer_output", .tuned = false},
    {.name = "npu::_npu_fusion_attention_grad_v3_get_max_workspace", .tuned = false},
    {.name = "npu::_npu_fusion_attention_grad_v3_infer_output", .tuned = false},
    {.name = "npu::_npu_dropout_gen_mask", .tuned = false},
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(npu, m) {
  const std::vector<at::Tag> seeded{at::Tag::nondeterministic_seeded};
  const std::string v3 = forward_arguments("int[]", "Tensor");
  const std::string grad_v3 = backward_arguments(kRandomTensors, "int[]", "Tensor");
  define(m, by_name<forward>(), seeded, "npu_fusion_attention", forward_arguments("int[]", "int[]"),
         ", Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, "
         "Tensor, int, int, int)");
  define(m, by_name<backward>(), {}, "npu_fusion_attention_grad",
         backward_arguments(kRandomIntegers, "int[]", "int[]"), kFiveTensors);

  define(m, by_name<forward_v3>(), seeded, "npu_fusion_attention_v3",
         forward_arguments("SymInt[]", "Tensor"), kSixTensors);
  define(m, by_name<into_out<forward_v3>>(), seeded, "npu_fusion_attention_v3.out", v3,
         ", Tensor? workspace=None, *, Tensor(a!)[] out", kSixTensors);
  define(m, by_name<empty_workspace>(), {}, "_npu_fusion_attention_v3_get_max_workspace", v3,
         ") -> Tensor");
  m.def(
      "_npu_fusion_attention_v3_infer_output(Tensor query, Tensor key, Tensor value, "
      "int head_num, str input_layout) -> (Tensor, Tensor, Tensor)",
      by_name<infer_output>());

  define(m, by_name<backward>(), {}, "npu_fusion_attention_grad_v3",
         backward_arguments(kRandomTensors, "SymInt[]", "Tensor"), kFiveTensors);
  define(m, by_name<into_out<backward>>(), {}, "npu_fusion_attention_grad_v3.out", grad_v3,
         ", Tensor? workspace=None, Tensor(a!)[] out", kFiveTensors);
  define(m, by_name<empty_workspace>(), {}, "_npu_fusion_attention_grad_v3_get_max_workspace",
         grad_v3, ") -> Tensor");
  m.def(
      "_npu_fusion_attention_grad_v3_infer_output(Tensor query, Tensor key, Tensor value, "
      "Tensor? pse=None, Tensor? sink=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      by_name<new_gradients>());

  m.def(
      "_npu_dropout_gen_mask.Tensor(Tensor self, int[] size, float p, int seed, int offset, *, "
      "bool? parallel=True, bool? sync=None) -> Tensor",
      by_name<dropout_gen_mask>());
}

// What autograd calls. Unlike upstream's gradient operators, these can be given the forward pass's
// dropout mask, and can skip the gradient of pse, which needs memory for every score.
TORCH_LIBRARY_FRAGMENT(foothill, m) {
  const char* const more = ", Tensor? dropout_mask=None, bool skip_pse=False";
  define(m, by_name<backward>(), {}, "_fusion_attention_backward",
         backward_arguments(kRandomIntegers, "int[]", "int[]"), more, kFiveTensors);
  define(m, by_name<backward>(), {}, "_fusion_attention_backward.v3",
         backward_arguments(kRandomTensors, "SymInt[]", "Tensor"), more, kFiveTensors);
}

}  // namespace foothill::npu::attention::fusion
