// Sends tokens to the ranks that hold their experts, and brings the results back.
//
// A slot is an expert on a rank. The ranks of shared experts come first, with one slot each, and
// then come the routed experts. Rows leave a rank by slot and then by token, and wait for their
// expert by slot, then by the rank that they came from.

#include <algorithm>
#include <numeric>

#include "support/integers.h"
#include "torch/ops/collective/ranks.h"
#include "torch/ops/core/integers.h"
#include "torch/ops/core/operator.h"
#include "torch/ops/norm/float32_rms_norm.h"
#include "torch/ops/quant/composed_quant.h"
#include "torch/ops/quant/quantized_tensor.h"

namespace foothill::npu::moe_distribute {
namespace {

constexpr std::int64_t kMostInt32 = std::numeric_limits<std::int32_t>::max();

std::int64_t special_experts(const Call& call, const char* argument) {
  return call.has(argument) ? call.integer(argument, 0, kMostInt32) : 0;
}

/// Where the experts are, and how many tokens there may be.
struct Layout {
  Layout(const Call& call, const Ranks& group, const c10::SymInt& width)
      : ranks(group.size()),
        rank(group.own_rank("ep_rank_id")),
        routed(call.integer("moe_expert_num", 1, 1024)),
        shared_ranks(call.integer("shared_expert_rank_num", 0, ranks - 1)),
        shared(shared_ranks == 0 ? 0 : call.integer("shared_expert_num", 1, 4)),
        first_copy(routed + special_experts(call, "zero_expert_num")),
        first_constant(first_copy + special_experts(call, "copy_expert_num")),
        all_experts(first_constant + special_experts(call, "const_expert_num")),
        ids(call.tensor("expert_ids", {at::kInt}, 2)),
        tokens(ids.sym_size(0)),
        top_k(ids.sym_size(1).guard_int(__FILE__, __LINE__)),
        global_tokens(call.integer("global_bs", 0, 512 * ranks)) {
    call.mode("expert_shard_type", {0});
    call.implemented(call.integer("tp_world_size", 0) <= 1, "a tp_world_size above 1");
    if (shared_ranks > 0) call.require_chip(Chips::kFromA3, "shared_expert_rank_num");
    if (all_experts > first_constant) call.require_chip(Chips::kFromA3, "const_expert_num");
    call.require(shared == 0 || shared_ranks % shared == 0, "shared_expert_num, ", shared,
                 ", must divide shared_expert_rank_num, but got ", shared_ranks);
    call.require(routed % (ranks - shared_ranks) == 0, "the ", ranks - shared_ranks,
                 " ranks of routed experts must divide moe_expert_num, but got ", routed);
    call.require(top_k >= 1 && top_k <= std::min<std::int64_t>(16, all_experts),
                 "expert_ids must have from 1 to 16 columns, and no more than the ", all_experts,
                 " experts, but got ", top_k);
    if (global_tokens == 0) global_tokens = tokens * ranks;
    call.require(global_tokens % ranks == 0 && global_tokens >= tokens * ranks,
                 "global_bs must be 0, or ep_world_size times the largest batch, which is at ",
                 "least ", tokens, ", but got ", global_tokens);
    check_chip_limits(call, width);
  }

  std::int64_t slots() const { return shared_ranks + routed; }
  std::int64_t slots_on(std::int64_t holder) const {
    return holder < shared_ranks ? 1 : routed / (ranks - shared_ranks);
  }
  std::int64_t first_slot(std::int64_t holder) const {
    return holder < shared_ranks ? holder
                                 : shared_ranks + (holder - shared_ranks) * slots_on(holder);
  }
  std::int64_t replicas() const { return shared_ranks / shared; }

  /// The most rows that can come to this rank.
  c10::SymInt capacity() const {
    if (rank >= shared_ranks) return global_tokens * std::min(slots_on(rank), top_k);
    return global_tokens / ranks * ((ranks + replicas() - 1) / replicas());
  }

  const std::int64_t ranks;
  const std::int64_t rank;
  const std::int64_t routed;
  const std::int64_t shared_ranks;
  const std::int64_t shared;
  /// After the routed experts come those that give zeros, those that copy, and the constant ones.
  const std::int64_t first_copy;
  const std::int64_t first_constant;
  const std::int64_t all_experts;
  const Tensor ids;
  const c10::SymInt tokens;
  const std::int64_t top_k;
  c10::SymInt global_tokens;

 private:
  /// comm_alg chooses the chip's path between ranks, and with it the limits.
  void check_chip_limits(const Call& call, const c10::SymInt& width) const {
    const bool a2 = is_chip(Generation::kA2);
    std::string_view path;
    if (call.has("comm_alg") && !is_chip(Generation::k950)) {
      path = a2 ? call.word("comm_alg", {"", "fullmesh", "hierarchy"})
                : call.word("comm_alg", {"", "fullmesh_v1", "fullmesh_v2", "hierarchy"});
    }
    const bool large = a2 ? path == "hierarchy" : path != "hierarchy" && path != "fullmesh_v2";
    const std::int64_t most_tokens = large ? 512 : 256;
    call.require(tokens >= 1 && tokens <= most_tokens, "a rank must have from 1 to ", most_tokens,
                 " tokens, but got ", tokens);
    const std::int64_t least = is_chip(Generation::kA3) ? 1024 : 1;
    const std::int64_t most = !a2 ? 8192 : large ? 10240 : 7168;
    call.require(width >= least && width <= most && (!a2 || width % 32 == 0),
                 "the hidden size must be from ", least, " to ", most,
                 a2 ? " and a multiple of 32" : "", ", but got ", width);
  }
};

/// What this rank sends. A choice is one of a token's `top_k` experts.
struct Outgoing {
  Outgoing(const Call& call, const Layout& layout)
      : experts(call.integers("expert_ids", 0, layout.all_experts - 1)),
        places(experts.size()),
        sizes(layout.slots()) {
    const std::int64_t k = layout.top_k;
    const std::vector<bool> active = active_choices(call, layout);
    for (std::int64_t token = 0; token < layout.ids.size(0); ++token) {
      const auto first = experts.begin() + token * k;
      bool any = false;
      for (std::int64_t i = token * k; i < (token + 1) * k; ++i) {
        any |= active[i];
        if (!active[i]) experts[i] = -1;
        if (!is_routed(layout, i)) continue;
        TORCH_CHECK(std::find(first, experts.begin() + i, experts[i]) == experts.begin() + i,
                    call.op(), ": a token's expert_ids must differ, but row ", token, " has ",
                    experts[i], " twice");
        places[i] = sizes[layout.shared_ranks + experts[i]]++;
      }
      if (any) active_tokens.push_back(token);
    }
    for (std::int64_t i = 0; i < layout.shared; ++i) {
      shared_slots.push_back(i * layout.replicas() + layout.rank % layout.replicas());
      sizes[shared_slots.back()] = std::ssize(active_tokens);
    }
    starts = starts_of(sizes);
    for (std::int64_t holder = 0; holder < layout.ranks; ++holder) {
      const std::int64_t first = layout.first_slot(holder);
      of_rank.push_back(starts[first + layout.slots_on(holder)] - starts[first]);
    }
  }

  bool is_routed(const Layout& layout, std::int64_t choice) const {
    return experts[choice] >= 0 && experts[choice] < layout.routed;
  }

  Integers experts;  ///< Of each choice, or -1 if the mask leaves it out.
  Integers places;   ///< How many earlier choices go to the same expert.
  Integers sizes;    ///< Of each slot's rows.
  Integers starts;
  Integers of_rank;
  Integers active_tokens;
  Integers shared_slots;  ///< The replica of each shared expert that serves this rank.

 private:
  static std::vector<bool> active_choices(const Call& call, const Layout& layout) {
    const Tensor mask = call.tensor("x_active_mask");
    std::vector<bool> active(layout.ids.numel(), true);
    if (!mask.defined()) return active;
    const Integers flags = integers_of(mask.to(at::kInt));
    call.require(mask.dim() == 2 || std::ranges::is_sorted(flags, std::greater()),
                 "in an x_active_mask of one dimension, every true must come before any false");
    for (std::size_t i = 0; i < active.size(); ++i) {
      active[i] = flags[mask.dim() == 2 ? i : i / layout.top_k] != 0;
    }
    return active;
  }
};

void check_mask(const Call& call, const Layout& layout) {
  call.shaped("x_active_mask", {at::kBool}, {{layout.tokens}, layout.ids.sym_sizes()});
}

/// The sum of each row of a table.
Integers row_sums(const Integers& table, std::int64_t rows) {
  Integers sums(rows);
  for (std::int64_t i = 0; i < std::ssize(table); ++i)
    sums[i * rows / std::ssize(table)] += table[i];
  return sums;
}

Integers ends_of(Integers sizes) {
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

// Dispatch.

/// What travels with each row. A tensor that is not sent is undefined.
struct Cargo {
  Tensor values;
  Tensor scales;
  Tensor weights;
};

/// Call x and its scales, and gives the dtype in which it travels.
c10::ScalarType checked_payload(const Call& call, const Layout& layout, const Tensor& x) {
  const std::int64_t mode = call.integer("quant_mode", 0, 5);
  call.require<c10::NotImplementedError>(mode == 0 || mode == 2, "quant_mode ", mode,
                                         " is not implemented, only 0 and 2");
  call.shaped("x", {}, {{layout.tokens, x.sym_size(1)}});
  if (x.scalar_type() == at::kInt && call.has("comm_alg") && is_chip(Generation::kA2)) {
    call.mode("quant_mode", {0});
    call.needed("scales");
    call.shaped("scales", {at::kFloat}, {{layout.tokens}});
    return at::kInt;
  }
  call.tensor("x", kHalves);
  call.require(mode == 2 || !call.given("scales"), "scales must be None unless quant_mode is 2");
  call.shaped("scales", {at::kFloat}, {{layout.shared + layout.routed, x.sym_size(1)}});
  return mode == 2 ? at::kChar : x.scalar_type();
}

Cargo loaded(const Call& call, const Layout& layout, const Outgoing& outgoing, bool quantises) {
  RowTerms tokens, smoothing, choices;
  for (std::int64_t i = 0; i < layout.shared; ++i) {
    std::int64_t row = outgoing.starts[outgoing.shared_slots[i]];
    for (const std::int64_t token : outgoing.active_tokens) {
      tokens.push_back({row, token});
      smoothing.push_back({row++, i});
    }
  }
  for (std::int64_t i = 0; i < std::ssize(outgoing.experts); ++i) {
    if (!outgoing.is_routed(layout, i)) continue;
    const std::int64_t expert = outgoing.experts[i];
    const std::int64_t row = outgoing.starts[layout.shared_ranks + expert] + outgoing.places[i];
    tokens.push_back({row, i / layout.top_k});
    smoothing.push_back({row, layout.shared + expert});
    choices.push_back({row, i});
  }
  const std::int64_t rows = outgoing.starts.back();
  const Tensor scales = call.tensor("scales");
  const Tensor weights = call.tensor("expert_scales");
  Cargo cargo{mixed(call.tensor("x"), tokens, rows), {}, {}};
  if (weights.defined()) cargo.weights = mixed(weights.flatten(), choices, rows);
  if (!quantises) {
    if (scales.defined()) cargo.scales = mixed(scales, tokens, rows);
    return cargo;
  }
  const Tensor values =
      scales.defined() ? mixed(scales, smoothing, rows).mul_(cargo.values) : cargo.values;
  std::tie(cargo.values, cargo.scales) = encoded_by_row(call, values);
  return cargo;
}

/// For each rank, the rows that it sends to each slot of this one. Every rank sees what all ranks
/// were given, so where those disagree, all of them throw.
Integers incoming_sizes(const Call& call, Ranks& ranks, const Layout& layout,
                        const Outgoing& outgoing) {
  const std::initializer_list<std::pair<const char*, std::int64_t>> settings{
      {"global_bs, which by default follows the batch,", layout.global_tokens.expect_int()},
      {"the columns of expert_ids", layout.top_k},
      {"shared_expert_rank_num", layout.shared_ranks},
      {"shared_expert_num", layout.shared}};
  Integers own = outgoing.sizes;
  for (const auto& setting : settings) own.push_back(setting.second);
  const Tensor message = call.empty({std::ssize(own)}, at::kLong);
  write_integers(own, message);
  const Integers all = integers_of(ranks.all_gather(message));
  Integers sizes;
  for (std::int64_t from = 0; from < layout.ranks; ++from) {
    const auto row = all.begin() + from * std::ssize(own);
    auto theirs = row + layout.slots();
    for (const auto& [name, value] : settings) {
      TORCH_CHECK(*theirs == value, call.op(), ": ", name,
                  " must be the same on all ranks, but got ", value, " here and ", *theirs,
                  " on rank ", from);
      ++theirs;
    }
    const auto first = row + layout.first_slot(layout.rank);
    sizes.insert(sizes.end(), first, first + layout.slots_on(layout.rank));
  }
  return sizes;
}

/// The limits in upstream's documents on the group and on its buffer.
void check_group(const Call& call, const Ranks& ranks, const Layout& layout, const Tensor& x) {
  const bool a2 = is_chip(Generation::kA2);
  if (is_chip(Generation::k950)) return;
  if (!call.has("comm_alg")) {
    return a2 ? ranks.chip_takes({16, 32, 64})
              : ranks.chip_takes({8, 16, 32, 64, 128, 144, 256, 288});
  }
  constexpr std::int64_t kMegabyte = 1 << 20;
  const std::int64_t batch = layout.global_tokens.expect_int() / layout.ranks;
  const std::int64_t local = layout.slots_on(layout.ranks - 1);
  const std::int64_t row = x.size(1) * x.element_size();
  const std::string& path = call["comm_alg"].toStringRef();
  if (path == "hierarchy") {
    const std::int64_t cargo = batch * (row + 16 * round_up(layout.top_k, 8));
    if (!a2) {
      ranks.chip_takes({16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256});
      return ranks.chip_needs_buffer(layout.routed * cargo + 404 * kMegabyte);
    }
    ranks.chip_takes({16, 32, 64});
    ranks.chip_needs_buffer((layout.routed + layout.ranks / 4) * round_up(cargo, 512) +
                            8 * kMegabyte);
  } else if (a2) {
    ranks.chip_takes({2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 256});
    const std::int64_t rows = batch * layout.ranks * std::min(local, layout.top_k);
    const std::int64_t scale = x.scalar_type() == at::kInt ? 32 : 0;
    ranks.chip_needs_buffer(2 * (rows * (row + scale) + 2 * kMegabyte));
  } else {
    const std::int64_t payload = path == "fullmesh_v2" ? 480 : 512;
    const std::int64_t arriving = round_up(round_up(row, 32) + 64, payload) / payload * 512;
    const std::int64_t returning = (layout.top_k + layout.shared) * round_up(row, 512);
    ranks.chip_needs_buffer(2 * batch * (local * layout.ranks * arriving + returning));
  }
}

Results dispatch(const Call& call) {
  Ranks ranks(call, "group_ep", "ep_world_size");
  const Tensor x = call.tensor("x", {}, 2);
  const Layout layout(call, ranks, x.sym_size(1));
  const c10::ScalarType dtype = checked_payload(call, layout, x);
  check_mask(call, layout);
  const bool weighted =
      call.shaped("expert_scales", {at::kFloat}, {layout.ids.sym_sizes()}).defined();
  const bool as_ends = call.mode("expert_token_nums_type", {0, 1}) == 0;

  // The chip keeps more in the places and the counts, and their shapes leave room for it.
  const c10::SymInt rows = layout.capacity();
  const c10::SymInt choices = layout.ids.sym_numel();
  const std::int64_t slots = layout.slots_on(layout.rank);
  const c10::SymInt spare = weighted && !is_chip(Generation::k950)
                                ? layout.global_tokens * (2 * layout.top_k * (layout.ranks / 8))
                                : 0;
  const auto unwritten = [&](const c10::SymInt& count, c10::ScalarType type) {
    return mark_unwritten(call.empty({count}, type));
  };
  const Cargo arrived{call.empty({rows, x.sym_size(1)}, dtype), unwritten(rows, at::kFloat),
                      unwritten(weighted ? rows : 0, at::kFloat)};
  const Tensor places =
      unwritten(call.has("comm_alg") ? choices.max(rows * 128) : choices, at::kInt);
  const Tensor expert_tokens = call.empty({slots}, at::kLong);
  const Tensor ends = unwritten(spare + layout.ranks * slots, at::kInt);
  const Tensor unused = unwritten(call.integer("tp_world_size"), at::kInt);
  if (call.has_values()) {
    check_group(call, ranks, layout, x);
    const Outgoing outgoing(call, layout);
    const Cargo cargo = loaded(call, layout, outgoing, dtype == at::kChar);
    ranks.plan(2 + (cargo.scales.defined() ? 1 : 0) + (weighted ? 1 : 0), dtype);
    const Integers sizes = incoming_sizes(call, ranks, layout, outgoing);
    const Integers of_rank = row_sums(sizes, layout.ranks);
    const RowTerms by_slot = transposing_terms(sizes, layout.ranks);
    for (const auto part : {&Cargo::values, &Cargo::scales, &Cargo::weights}) {
      if (!(cargo.*part).defined()) continue;
      const Tensor got =
          ranks.all_to_all(cargo.*part, outgoing.of_rank, of_rank, std::ssize(by_slot));
      mix_rows_into(got.dim() == 2 ? got : got.unsqueeze(1), by_slot,
                    (arrived.*part).slice(0, 0, std::ssize(by_slot)));
    }
    mark_unwritten(arrived.values.slice(0, std::ssize(by_slot)));
    const Integers by_source = transposed_table(sizes, layout.ranks);
    const Integers of_slot = row_sums(by_source, slots);
    write_integers(outgoing.places, places);
    write_integers(as_ends ? ends_of(of_slot) : of_slot, expert_tokens);
    write_integers(ends_of(by_source), ends);
  }
  return {arrived.values, arrived.scales, places, expert_tokens, ends, unused, arrived.weights};
}

// Combine.

const char* places_argument(const Call& call) {
  return call.has("expand_idx") ? "expand_idx" : "assist_info_for_combine";
}

/// The first `count` elements of an int32 vector.
Tensor leading(const Call& call, const char* argument, const c10::SymInt& count) {
  const Tensor vector = call.tensor(argument, {at::kInt}, 1);
  TORCH_CHECK(vector.sym_size(0) >= count, call.op(), ": ", argument, " must be what dispatch ",
              "returned, with at least ", count, " elements, but got ", vector.sym_size(0));
  return vector.narrow_symint(0, 0, count);
}

/// For each slot of this rank, the rows that came from each rank.
Integers returning_sizes(const Call& call, const Tensor& ends, std::int64_t rows) {
  Integers sizes = integers_of(ends);
  call.check_range("ep_send_counts", sizes, 0, rows);
  call.require(std::ranges::is_sorted(sizes),
               "ep_send_counts holds cumulative ends and must not decrease");
  std::adjacent_difference(sizes.begin(), sizes.end(), sizes.begin());
  return sizes;
}

/// From the rows that come back to the tokens.
RowTerms terms_to_tokens(const Call& call, const Layout& layout, const Outgoing& outgoing,
                         const Integers& places, const std::vector<float>& weights) {
  RowTerms terms;
  for (std::int64_t i = 0; i < std::ssize(places); ++i) {
    if (!outgoing.is_routed(layout, i)) continue;
    const std::int64_t slot = layout.shared_ranks + outgoing.experts[i];
    TORCH_CHECK(places[i] >= 0 && places[i] < outgoing.sizes[slot], call.op(), ": ",
                places_argument(call), " must be from 0 to ", outgoing.sizes[slot] - 1,
                " at position ", i, ", but got ", places[i]);
    terms.push_back({i / layout.top_k, outgoing.starts[slot] + places[i], weights[i]});
  }
  for (const std::int64_t slot : outgoing.shared_slots) {
    std::int64_t row = outgoing.starts[slot];
    for (const std::int64_t token : outgoing.active_tokens) terms.push_back({token, row++});
  }
  return terms;
}

/// Checks the inputs of the experts that need no other rank.
void check_local_experts(const Call& call, const Layout& layout, const Tensor& expand_x) {
  const Dtypes dtype{expand_x.scalar_type()};
  const c10::SymInt width = expand_x.sym_size(1);
  if (const Tensor shared = call.tensor("shared_expert_x", dtype); shared.defined()) {
    call.require_chip(Chips::kFromA3, "shared_expert_x");
    call.tensor("shared_expert_x", {}, 2, 3);
    call.check_shape("shared_expert_x, as rows,", shared.flatten(0, -2), {{layout.tokens, width}});
  }
  if (!call.has("ori_x")) return;
  if (layout.all_experts > layout.first_copy) call.needed("ori_x");
  call.shaped("ori_x", dtype, {{layout.tokens, width}});
  const std::int64_t constants = layout.all_experts - layout.first_constant;
  for (const char* argument : {"const_expert_alpha_1", "const_expert_alpha_2", "const_expert_v"}) {
    if (constants > 0) call.needed(argument);
    call.shaped(argument, dtype, {{constants, width}});
  }
}

void add_local_experts(const Call& call, const Layout& layout, const Outgoing& outgoing,
                       const std::vector<float>& weights, const Tensor& sums) {
  const auto wide = [&](const char* argument) { return call.tensor(argument).to(at::kFloat); };
  const std::int64_t tokens = sums.size(0);
  RowTerms copies, constants, active;
  for (std::int64_t i = 0; i < std::ssize(weights); ++i) {
    const std::int64_t token = i / layout.top_k;
    if (outgoing.experts[i] >= layout.first_constant) {
      constants.push_back({token, outgoing.experts[i] - layout.first_constant, weights[i]});
    } else if (outgoing.experts[i] >= layout.first_copy) {
      copies.push_back({token, token, weights[i]});
    }
  }
  if (!copies.empty()) sums.add_(mixed(wide("ori_x"), copies, tokens));
  if (!constants.empty()) {
    sums.addcmul_(mixed(wide("const_expert_alpha_1"), constants, tokens), wide("ori_x"));
    sums.add_(mixed(wide("const_expert_alpha_2").mul(wide("const_expert_v")), constants, tokens));
  }
  if (!call.given("shared_expert_x")) return;
  for (const std::int64_t token : outgoing.active_tokens) active.push_back({token, token});
  sums.add_(mixed(call.tensor("shared_expert_x").flatten(0, -2), active, tokens));
}

/// Each token's weighted sum, in float32. expand_scales only lets a chip apply expert_scales
/// before the rows travel.
Tensor combined(const Call& call, Ranks& ranks) {
  const Tensor expand_x = call.tensor("expand_x", kHalves, 2);
  const Layout layout(call, ranks, expand_x.sym_size(1));
  const std::int64_t slots = layout.slots_on(layout.rank);
  const Tensor scales = call.shaped("expert_scales", {at::kFloat}, {layout.ids.sym_sizes()});
  const Tensor places = leading(call, places_argument(call), layout.ids.sym_numel());
  const Tensor ends = leading(call, "ep_send_counts", layout.ranks * slots);
  const bool travels_as_int8 = call.mode("comm_quant_mode", {0, 2}) == 2;
  call.tensor("expand_scales", {at::kFloat}, 1);
  check_mask(call, layout);
  check_local_experts(call, layout, expand_x);
  if (!call.has_values()) return call.empty({layout.tokens, expand_x.sym_size(1)}, at::kFloat);

  if (travels_as_int8) {
    report_argument(
        call.op(),
        "with comm_quant_mode 2 a chip rounds the rows to int8 on their way, in a manner that "
        "upstream does not publish, so its sums are less exact than these",
        "Check the accuracy on a chip, or pass 0.");
  }
  const Outgoing outgoing(call, layout);
  const std::vector<float> weights = floats_of(scales);
  const RowTerms terms = terms_to_tokens(call, layout, outgoing, integers_of(places), weights);
  const Integers sizes = returning_sizes(call, ends, expand_x.size(0));
  const RowTerms by_rank = transposing_terms(sizes, slots);
  const Tensor returned = ranks.all_to_all(mixed(expand_x, by_rank, std::ssize(by_rank)),
                                           row_sums(transposed_table(sizes, slots), layout.ranks),
                                           outgoing.of_rank, outgoing.starts.back());
  Tensor sums = mixed(returned.to(at::kFloat), terms, layout.tokens);
  add_local_experts(call, layout, outgoing, weights, sums);
  return sums;
}

Results combine(const Call& call) {
  Ranks ranks(call, "group_ep", "ep_world_size");
  return {combined(call, ranks).to(call.tensor("expand_x").scalar_type())};
}

Results combine_add_rms_norm(const Call& call) {
  Ranks ranks(call, "group_ep", "ep_world_size");
  call.require_chip(Chips::kFromA3, "this operator");
  const c10::SymInt width = call.tensor("expand_x", {at::kBFloat16}, 2).sym_size(1);
  const c10::SymInt tokens = call.tensor("expert_ids", {}, 2).sym_size(0);
  const Tensor residual = call.shaped("residual_x", {at::kBFloat16}, {{tokens, 1, width}});
  const Tensor gamma = call.shaped("gamma", {at::kBFloat16}, {{width}});
  const Tensor x = combined(call, ranks).unsqueeze(1).add_(residual);
  const Tensor rstd = rms_norm_rstd(x, call.real("norm_eps"));
  const auto rounded = [&](const Tensor& values) {
    return call.empty(values.sym_sizes(), at::kBFloat16).copy_(values);
  };
  return {rounded(x.mul(rstd).mul_(gamma)), rstd, rounded(x)};
}

Results barrier(const Call& call) {
  Ranks ranks(call, "group", "world_size");
  call.require_chip(Chips::kFromA3, "this operator");
  const Tensor x = call.tensor("x_ref");
  ranks.all_gather(call.empty({0}, at::kByte));
  return {x.clone(at::MemoryFormat::Contiguous)};
}

constexpr const char* kDispatchLimits = "quant_mode other than 0 or 2; tp_world_size above 1";
constexpr const char* kCombineLimits = "tp_world_size above 1";

const Operators kDistribution{
    {.schema = "npu_moe_distribute_dispatch(Tensor x, Tensor expert_ids, str group_ep, "
               "int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, "
               "Tensor? x_active_mask=None, Tensor? expert_scales=None, str group_tp=\"\", "
               "int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, "
               "int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, "
               "int global_bs=0, int expert_token_nums_type=1) -> (Tensor, Tensor, Tensor, "
               "Tensor, Tensor, Tensor, Tensor)",
     .run = dispatch,
     .limits = kDispatchLimits},
    {.schema = "npu_moe_distribute_dispatch_v2(Tensor x, Tensor expert_ids, str group_ep, "
               "int ep_world_size, int ep_rank_id, int moe_expert_num, *, Tensor? scales=None, "
               "Tensor? x_active_mask=None, Tensor? expert_scales=None, "
               "Tensor? elastic_info=None, Tensor? performance_info=None, str group_tp=\"\", "
               "int tp_world_size=0, int tp_rank_id=0, int expert_shard_type=0, "
               "int shared_expert_num=1, int shared_expert_rank_num=0, int quant_mode=0, "
               "int global_bs=0, int expert_token_nums_type=1, str comm_alg=\"\", "
               "int zero_expert_num=0, int copy_expert_num=0, int const_expert_num=0, "
               "int? y_dtype=None, int? x_dtype=None, int? scales_dtype=None) -> (Tensor, Tensor, "
               "Tensor, Tensor, Tensor, Tensor, Tensor)",
     .run = dispatch,
     .lacks = "elastic_info, performance_info, y_dtype, x_dtype, scales_dtype",
     .limits = kDispatchLimits},
    {.schema = "npu_moe_distribute_combine(Tensor expand_x, Tensor expert_ids, Tensor expand_idx, "
               "Tensor ep_send_counts, Tensor expert_scales, str group_ep, int ep_world_size, "
               "int ep_rank_id, int moe_expert_num, *, Tensor? tp_send_counts=None, "
               "Tensor? x_active_mask=None, Tensor? activation_scale=None, "
               "Tensor? weight_scale=None, Tensor? group_list=None, Tensor? expand_scales=None, "
               "Tensor? shared_expert_x=None, str group_tp=\"\", int tp_world_size=0, "
               "int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
               "int shared_expert_rank_num=0, int global_bs=0, int out_dtype=0, "
               "int comm_quant_mode=0, int group_list_type=0) -> Tensor",
     .run = combine,
     .lacks = "activation_scale, weight_scale, group_list, out_dtype, group_list_type",
     .limits = kCombineLimits},
    {.schema = "npu_moe_distribute_combine_v2(Tensor expand_x, Tensor expert_ids, "
               "Tensor assist_info_for_combine, Tensor ep_send_counts, Tensor expert_scales, "
               "str group_ep, int ep_world_size, int ep_rank_id, int moe_expert_num, *, "
               "Tensor? tp_send_counts=None, Tensor? x_active_mask=None, "
               "Tensor? expand_scales=None, Tensor? shared_expert_x=None, "
               "Tensor? elastic_info=None, Tensor? ori_x=None, Tensor? const_expert_alpha_1=None, "
               "Tensor? const_expert_alpha_2=None, Tensor? const_expert_v=None, "
               "Tensor? performance_info=None, str group_tp=\"\", int tp_world_size=0, "
               "int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
               "int shared_expert_rank_num=0, int global_bs=0, int comm_quant_mode=0, "
               "str comm_alg=\"\", int zero_expert_num=0, int copy_expert_num=0, "
               "int const_expert_num=0) -> Tensor",
     .run = combine,
     .lacks = "elastic_info, performance_info",
     .limits = kCombineLimits},
    {.schema = "npu_moe_distribute_combine_add_rms_norm(Tensor expand_x, Tensor expert_ids, "
               "Tensor expand_idx, Tensor ep_send_counts, Tensor expert_scales, "
               "Tensor residual_x, Tensor gamma, str group_ep, int ep_world_size, int ep_rank_id, "
               "int moe_expert_num, *, Tensor? tp_send_counts=None, Tensor? x_active_mask=None, "
               "Tensor? activation_scale=None, Tensor? weight_scale=None, "
               "Tensor? group_list=None, Tensor? expand_scales=None, "
               "Tensor? shared_expert_x=None, Tensor? elastic_info=None, Tensor? ori_x=None, "
               "Tensor? const_expert_alpha_1=None, Tensor? const_expert_alpha_2=None, "
               "Tensor? const_expert_v=None, str group_tp=\"\", int tp_world_size=0, "
               "int tp_rank_id=0, int expert_shard_type=0, int shared_expert_num=1, "
               "int shared_expert_rank_num=0, int global_bs=0, int out_dtype=0, "
               "int comm_quant_mode=0, int group_list_type=0, str comm_alg=\"\", "
               "float norm_eps=1e-06, int zero_expert_num=0, int copy_expert_num=0, "
               "int const_expert_num=0) -> (Tensor, Tensor, Tensor)",
     .run = combine_add_rms_norm,
     .lacks =
         "activation_scale, weight_scale, group_list, elastic_info, out_dtype, group_list_type",
     .limits = kCombineLimits},
    {.schema = "_npu_distribute_barrier(Tensor x_ref, str group, int world_size, *, "
               "Tensor? time_out=None, Tensor? elastic_info=None) -> Tensor",
     .run = barrier,
     .lacks = "time_out, elastic_info"},
};

}  // namespace
}  // namespace foothill::npu::moe_distribute
