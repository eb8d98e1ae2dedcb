// Attention in memory that is linear in the sequence, after Dao et al. (FlashAttention, 2022):
// S = scale Q K^T + bias, P = softmax(S) and O = P V, where S and P exist only a tile at a time.
//
// A block owns BlockM rows of the queries, or of the keys, and the others stream past it BlockN at a
// time. So the backward pass takes two kernels, and no atomics. An engine (wgmma.cuh or block.cuh)
// holds the tiles, and has two GEMMs: SS multiplies owned rows by a streamed tile's transpose, as for
// Q K^T, and RS multiplies a fragment in registers by a streamed tile, as for P V.
#pragma once

#include "gemm/common.cuh"
#include "thread_group.cuh"

namespace gc {

enum class Owns { Queries, Keys };

// Where a lane's accumulator `n` lies. Every engine has the layout of tensor cores: a warp has 16
// rows, and each lane pairs of neighbouring columns in two of them.
GC_INLINE int fragment_row(int n) { return threadIdx.x % 32 / 4 + n / 2 % 2 * 8; }
GC_INLINE int fragment_column(int n) { return n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2; }

template <typename Vector> constexpr int mask_width = sizeof(Vector) / sizeof(Vector{}[0]);

GC_INLINE bool any_lane(bool vote) { return __ballot_sync(~0u, vote); }

// How many sequences, owned rows, and queries that stream past owned keys are more than padding.
struct LiveExtents {
  int64_t batch, owned, streamed;
};

// The rows that a block owns, and its steps through the streamed ones. With grouped-query attention,
// keys meet all the `group` heads that share them.
template <int Batch, int HeadsQ, int HeadsK, int SeqlenQ, int SeqlenK, bool Causal, Owns Own, int BlockM, int BlockN>
struct WorkTile {
  static constexpr int seqlen_q = SeqlenQ, seqlen_k = SeqlenK, group = HeadsQ / HeadsK;
  static constexpr bool owns_keys = Own == Owns::Keys;
  static constexpr bool is_ragged_q = SeqlenQ % (owns_keys ? BlockN : BlockM), is_ragged_k = SeqlenK % (owns_keys ? BlockM : BlockN);
  static constexpr int64_t scores = int64_t(Batch) * HeadsQ * SeqlenQ * SeqlenK;
  int batch, head, first, length;
  int begin, steps_per_head;

  GC_INLINE int steps() const { return steps_per_head * (owns_keys ? group : 1); }
  GC_INLINE int stream_head(int step) const { return owns_keys ? head * group + head_in_group(step) : head / group; }
  GC_INLINE int stream_first(int step) const { return begin + (step - head_in_group(step) * steps_per_head) * BlockN; }
  static GC_INLINE int query(int first_row, int first, int n) { return owns_keys ? first + fragment_column(n) : first_row + fragment_row(n); }
  static GC_INLINE int key(int first_row, int first, int n) { return owns_keys ? first_row + fragment_row(n) : first + fragment_column(n); }
  template <typename Index>
  GC_INLINE Index offset_of_score(int step, int query, int key) const {
    return ((Index(batch) * HeadsQ + (owns_keys ? stream_head(step) : head)) * SeqlenQ + query) * SeqlenK + key;
  }
  GC_INLINE bool is_masked(int query, int key) const {
    return key >= length || (Causal && key > query) || (owns_keys && is_ragged_q && query >= SeqlenQ);
  }

  // The tile scheduler: visits a block's work tiles, the longest first. With `Pairs`, each is followed
  // by as short a one, which evens out the work under a causal mask.
  template <int Blocks, bool Pairs, typename Length, typename Visit>
  static GC_INLINE void for_each(int block, LiveExtents live, Length length, Visit visit) {
    constexpr int heads = owns_keys ? HeadsK : HeadsQ, members = 1 + Pairs;
    const int batches = minimum<int64_t>(live.batch, Batch), queries = minimum<int64_t>(live.streamed, SeqlenQ);
    const int tiles = (int(minimum<int64_t>(live.owned, owns_keys ? SeqlenK : SeqlenQ)) + BlockM - 1) / BlockM, units = (tiles + Pairs) / members;
#pragma unroll 1
    for (int n = 0, unit; (unit = block + n / members * Blocks) < batches * heads * units; ++n) {
      const int own = unit % units, rank = n % members ? tiles - 1 - own : own, batch = unit / units / heads;
      if (n % members && rank == own) continue;
      const int first = (owns_keys ? rank : tiles - 1 - rank) * BlockM, seen = minimum(length(batch)[0], SeqlenK);
      const int begin = owns_keys && Causal ? first / BlockN * BlockN : 0;
      const int end = owns_keys ? (first < seen ? queries : 0) : Causal ? minimum(seen, first + BlockM) : seen;
      visit(WorkTile{batch, unit / units % heads, first, seen, begin, (maximum(end - begin, 0) + BlockN - 1) / BlockN});
    }
  }

 private:
  GC_INLINE int head_in_group(int step) const { return owns_keys && group > 1 ? step / steps_per_head : 0; }
};

// Visits a lane's vectors of `mask(batch, head, query, key)`: `visit(n, element)`, for each accumulator.
template <int Count, typename WorkTile, typename Mask, typename Visit>
GC_INLINE void for_each_of_mask(const WorkTile& work, int first_row, int step, Mask mask, Visit visit) {
  constexpr int width = mask_width<decltype(mask(0, 0, 0, 0))>;
  const int first = work.stream_first(step), head = WorkTile::owns_keys ? work.stream_head(step) : work.head;
  unrolled<Count / width>([&](int x) {
    const int query = work.query(first_row, first, x * width), key = work.key(first_row, first, x * width);
    const auto vector = mask(work.batch, head, WorkTile::is_ragged_q ? minimum(query, WorkTile::seqlen_q - 1) : query,
                             WorkTile::is_ragged_k ? minimum(key, WorkTile::seqlen_k - width) : key);
    unrolled<width>([&](int i) { visit(x * width + i, vector[i]); });
  });
}

// What a row gives if it sees no key. `Guarded` is zeros, and for a row of NaN too.
enum class MaskedRows { Zeros, Nan, Guarded };

// Turns Q K^T into P. With `FoldsScale` there is no bias, and the scale waits for the exponent's FMA.
// Where `select` is false, a score is its bias alone.
template <typename T, bool FoldsScale, MaskedRows Policy, typename Bias, typename Select>
struct Softmax {
  using Acc = Wide<T>;
  static constexpr MaskedRows policy = Policy;
  static constexpr bool is_guarded = Policy == MaskedRows::Guarded, fuses_shift = is_half<T>;
  static constexpr Acc log2_e = 1.4426950408889634074, lowest = -infinity;
  Acc scale;
  Bias bias;
  Select select;

  template <typename WorkTile, int Count>
  GC_INLINE void zero_unselected(Acc (&acc)[Count], const WorkTile& work, int first_row, int step) const {
    for_each_of_mask<Count>(work, first_row, step, select, [&](int n, bool is_selected) { acc[n] = is_selected ? acc[n] : 0; });
  }

  template <typename WorkTile, int Count>
  GC_INLINE void bias_and_mask(Acc (&scores)[Count], const WorkTile& work, int first_row, int step) const {
    if constexpr (!FoldsScale) {
      zero_unselected(scores, work, first_row, step);
      for_each_of_mask<Count>(work, first_row, step, bias, [&](int n, Acc term) {
        scores[n] = term == lowest ? lowest : multiply_add(scores[n], scale, term);
      });
    }
    const int first = work.stream_first(step), last = first + 2 * Count - 1;
    const bool is_at_edge = WorkTile::owns_keys ? work.is_masked(first, first_row + 15) || work.is_masked(last, 0)
                                                : work.is_masked(first_row, last);
    if (!is_at_edge) return;
    unrolled<Count>([&](int n) {
      scores[n] = work.is_masked(work.query(first_row, first, n), work.key(first_row, first, n)) ? lowest : scores[n];
    });
  }

  GC_INLINE Acc logit(Acc score) const { return FoldsScale ? score * scale : score; }
  static GC_INLINE Acc exponential(Acc x) { return power_of_two(x * log2_e); }
  GC_INLINE Acc probability(Acc score, Acc shift) const {
    if constexpr (fuses_shift) return power_of_two(multiply_add(score, logit(log2_e), -log2_e * shift));
    else return exponential(score - shift);
  }

  // `probability` rounds at the size of the shift, as an lse does. That is harmless only while the error
  // is far below a 16-bit P's own. Other scores are centered first, and need no shift.
  static GC_INLINE bool needs_centering(Acc shift) { return !is_half<T> || !(abs(shift) < 512); }
  GC_INLINE Acc centered(Acc score, Acc shift, Acc residual = 0) const {
    const Acc below = minimum(logit(score) - shift - residual, Acc(rescale_threshold));
    return FoldsScale ? below * (1 / scale) : below;
  }

  // How far a logit may pass its row max, and a little less than the P of such a logit, which float16 holds.
  static constexpr Acc rescale_threshold = is_half<T> ? 8 : 0, largest_p = 2900;
};

// dropout.cuh has the other case.
template <typename Gains>
struct NoDropout {
  Gains gains;

  GC_INLINE auto gain(int batch) const { return gains(batch)[0]; }
  template <int BlockN, typename... Anything>
  GC_INLINE Vector<int, 2> load_ahead(const Anything&...) const { return {}; }
  template <int BlockN, typename... Anything>
  GC_INLINE auto draw(const Anything&...) const { return [](int) { return true; }; }
};

template <typename T, int Width, int Seqlen, int HeadDim, int64_t BatchStride, int64_t HeadStride, int64_t TimeStride>
struct AttentionOutput {
  T* memory;

  template <typename WorkTile>
  GC_INLINE void set(const WorkTile& work, int time, int at, const Vector<Wide<T>, Width>& values) const {
    if (time < Seqlen && at < HeadDim) store(memory + work.batch * BatchStride + work.head * HeadStride + time * TimeStride + at, values);
  }

  // For a result with an element for each score. A lane's pairs are stored with no shuffle.
  template <typename WorkTile, int Count>
  GC_INLINE void set_scores(const WorkTile& work, int first_row, int step, const Wide<T> (&acc)[Count]) const {
    unrolled<Count / Width>([&](int x) {
      Vector<Wide<T>, Width> values;
      unrolled<Width>([&](int i) { values[i] = acc[x * Width + i]; });
      set(work, first_row + fragment_row(x * Width), step * 2 * Count + fragment_column(x * Width), values);
    });
  }

  template <typename Engine, typename WorkTile, int Count>
  GC_INLINE void run_epilogue(const Engine& engine, const WorkTile& work, const Wide<T> (&acc)[Count]) const {
    const auto storing = [&](int time, int at) {
      return [&, time, at](const Vector<Wide<T>, Width>& values) { set(work, time, at, values); };
    };
    warp_epilogue<T, Width, 2 * Count, 1>(acc, engine.staging(), storing, work.first + 16 * engine.warp(), 0);
  }
};

struct NoOutput {
  template <typename... Anything> GC_INLINE void set(const Anything&...) const {}
  template <typename... Anything> GC_INLINE void set_scores(const Anything&...) const {}
  template <typename... Anything> GC_INLINE void run_epilogue(const Anything&...) const {}
};

// What a lane's two rows have from some of the keys: the m, l and o of the online softmax.
template <typename Acc, int HeadDim>
struct PartialAttention {
  Acc o[HeadDim / 2] = {}, row_max[2] = {-infinity, -infinity}, row_sum[2] = {};
};

// Takes a row's next split of the keys into its running max, and then each of its sums. One that sees no key changes nothing.
template <typename Acc>
struct SplitMerger {
  Acc of_total, of_split;

  GC_INLINE SplitMerger(Acc& row_max, Acc split_max) {
    const Acc new_max = maximum(row_max, split_max), shift = new_max == Acc(-infinity) ? 0 : new_max, log2_e = 1.4426950408889634074;
    of_total = power_of_two((row_max - shift) * log2_e), of_split = power_of_two((split_max - shift) * log2_e), row_max = new_max;
  }

  GC_INLINE void operator()(Acc& total, Acc split) const { total = multiply_add(split, of_split, total * of_total); }
};

template <MaskedRows Policy, typename Acc>
GC_INLINE bool gives_zeros(Acc row_sum) {
  return Policy == MaskedRows::Guarded ? !(row_sum > 0) : Policy == MaskedRows::Zeros && row_sum == 0;
}

// The steps from `first_step` to `end_step`, by online softmax. With a row max m, a row keeps
// l = sum exp(S - m) and o = sum exp(S - m) V. Both are multiplied by exp(m - m') when m becomes m', and O = o / l whatever m is.
// So m need not be the true max, and moves only when a logit passes it by more than the threshold.
// After the first step that is rare, so P is tried with the old m, and the step's max is sought only
// if that P is too large, or if m moved in the step before.
template <typename Engine, typename WorkTile, typename Softmax, typename Dropout>
GC_INLINE auto attend(Engine& engine, const WorkTile& work, const Softmax& softmax, const Dropout& dropout, int first_step, int end_step) {
  using Acc = typename Engine::Acc;
  const int first_row = work.first + 16 * engine.warp();
  PartialAttention<Acc, Engine::head_dim> partial;
  auto& o = partial.o;
  Acc (&row_max)[2] = partial.row_max, (&row_sum)[2] = partial.row_sum, shifts[2] = {};
  bool is_settled = false;  // every row of the warp has a max that serves as its shift
#pragma unroll 1
  for (int step = first_step; step < end_step; ++step) {
    Acc s[Engine::block_n / 2];
    const int k_stage = engine.template wait_for_tile<0>(work, step);
    engine.template start_gemm_ss<0>(s, k_stage);
    const auto is_kept = dropout.template draw<Engine::block_n>(work, first_row, step);
    engine.template wait_for_gemms<0>(s);
    engine.release(k_stage);
    softmax.bias_and_mask(s, work, first_row, step);

    engine.begin_turn(s);
    decltype(engine.to_fragment(s)) p_fragment;
    Acc step_sum[2];
    const auto exponentiate = [&] {
      Acc p[Engine::block_n / 2];
      step_sum[0] = step_sum[1] = 0;
      unrolled<Engine::block_n / 2>([&](int n) { step_sum[n / 2 % 2] += p[n] = softmax.probability(s[n], shifts[n / 2 % 2]); });
      unrolled<Engine::block_n / 2>([&](int n) { p[n] = is_kept(n) ? p[n] : 0; });
      p_fragment = engine.to_fragment(p);
    };
    if (is_settled) {
      exponentiate();
      is_settled = !any_lane(!(step_sum[0] < softmax.largest_p && step_sum[1] < softmax.largest_p));
    }
    if (!is_settled) {
      Vector<Acc, 2> step_max = {{s[0], s[2]}};
      unrolled<Engine::block_n / 2>([&](int n) { step_max[n / 2 % 2] = maximum(step_max[n / 2 % 2], s[n]); });
      ThreadGroup<4, 1>::all_reduce(step_max, [](Acc a, Acc b) { return maximum(a, b); });
      Acc rescale[2];
      bool centers[2];
      unrolled<2>([&](int y) {
        const Acc greatest = softmax.logit(step_max[y]);
        const Acc new_max = greatest - row_max[y] <= softmax.rescale_threshold ? row_max[y] : maximum(row_max[y], greatest);
        shifts[y] = new_max == softmax.lowest ? 0 : new_max;
        rescale[y] = softmax.exponential(row_max[y] - shifts[y]);
        row_max[y] = new_max, row_sum[y] *= rescale[y];
        centers[y] = softmax.fuses_shift && softmax.needs_centering(shifts[y]);
      });
      unrolled<Engine::head_dim / 2>([&](int n) { o[n] *= rescale[n / 2 % 2]; });
      if (centers[0] || centers[1]) {
        unrolled<Engine::block_n / 2>([&](int n) { s[n] = centers[n / 2 % 2] ? softmax.centered(s[n], shifts[n / 2 % 2]) : s[n]; });
        unrolled<2>([&](int y) { shifts[y] = centers[y] ? 0 : shifts[y]; });
      }
      exponentiate();
      const bool has_moved = step > first_step && rescale[0] * rescale[1] != 1;
      is_settled = softmax.rescale_threshold > 0 &&
                   !any_lane(has_moved || centers[0] || centers[1] || row_max[0] == softmax.lowest || row_max[1] == softmax.lowest);
    }
    engine.end_turn(p_fragment.words);
    unrolled<2>([&](int y) { row_sum[y] += step_sum[y]; });

    const int v_stage = engine.template wait_for_tile<1>(work, step);
    engine.start_gemm_rs(o, p_fragment, v_stage);
    engine.template wait_for_gemms<0>(o, p_fragment.words);
    engine.release(v_stage);
  }
  unrolled<2>([&](int y) { ThreadGroup<4, 1>::all_reduce(row_sum[y], [](Acc a, Acc b) { return a + b; }); });
  return partial;
}

// The forward pass. With `SplitSteps`, it starts afresh after so many, and so has the bits of split_kv.cuh.
//
// The backward pass gets lse = m + log(l), and its residual, which is what rounding takes from that
// sum: beside an m of -1e9, the whole logarithm.
template <int SplitSteps, typename Engine, typename WorkTile, typename Softmax, typename Dropout, typename Output, typename Lse, typename Residual>
GC_INLINE void attention_forward(Engine& engine, const WorkTile& work, const Softmax& softmax, const Dropout& dropout,
                                 Output output, Lse lse, Residual residual) {
  using Acc = typename Engine::Acc;
  const int first_row = work.first + 16 * engine.warp();
  PartialAttention<Acc, Engine::head_dim> total;
  auto& o = total.o;
  Acc (&row_max)[2] = total.row_max, (&row_sum)[2] = total.row_sum;
  engine.begin_work(work);
  if constexpr (SplitSteps == 0) {
    total = attend(engine, work, softmax, dropout, 0, work.steps());
  } else {
#pragma unroll 1
    for (int step = 0; step < work.steps(); step += SplitSteps) {
      const auto split = attend(engine, work, softmax, dropout, step, SplitSteps > 1 ? minimum(step + SplitSteps, work.steps()) : step + 1);
      const SplitMerger<Acc> merge[2] = {{row_max[0], split.row_max[0]}, {row_max[1], split.row_max[1]}};
      unrolled<2>([&](int y) { merge[y](row_sum[y], split.row_sum[y]); });
      unrolled<Engine::head_dim / 2>([&](int n) { merge[n / 2 % 2](o[n], split.o[n]); });
    }
  }
  engine.end_work();
  bool is_void[2];
  unrolled<2>([&](int y) {
    is_void[y] = gives_zeros<Softmax::policy>(row_sum[y]);
    if (const int query = first_row + fragment_row(2 * y); threadIdx.x % 4 == 0) {
      const Acc logarithm = log(row_sum[y]), rounded = row_max[y] + logarithm;
      lse.set(work, query, 0, Vector<Acc, 1>::of(is_void[y] ? Acc(infinity) : rounded));
      residual.set(work, query, 0, Vector<Acc, 1>::of(is_void[y] ? 0 : row_max[y] - rounded + logarithm));
    }
    row_sum[y] = is_void[y] ? 0 : dropout.gain(work.batch) / row_sum[y];
  });
  unrolled<Engine::head_dim / 2>([&](int n) { o[n] = softmax.is_guarded && is_void[n / 2 % 2] ? 0 : o[n] * row_sum[n / 2 % 2]; });
  output.run_epilogue(engine, work, o);
}

// The backward pass for dQ = scale dS K. It recomputes P = exp(S - lse), and dP = dO V^T. The softmax's
// VJP is dS = P * (dP - delta), where delta = rowsum(P * dP). As O = P V, that is also rowsum(dO * O),
// which an earlier kernel computes. dS is also the bias's gradient, which is stored in place of dQ if that is wanted.
template <typename Engine, typename WorkTile, typename Softmax, typename Dropout, typename Lse, typename Residual, typename Delta,
          typename Output, typename BiasOutput>
GC_INLINE void attention_backward_dq(Engine& engine, const WorkTile& work, const Softmax& softmax, const Dropout& dropout,
                                     Lse lse, Residual residual, Delta delta, Output dq_output, BiasOutput dbias_output) {
  using Acc = typename Engine::Acc;
  const int first_row = work.first + 16 * engine.warp();
  Acc dq[Engine::head_dim / 2] = {}, row_lse[2], row_delta[2];
  const auto fetch = [&](Acc (&into)[2], const auto& statistic) {
    unrolled<2>([&](int y) { into[y] = statistic(work.batch, work.head, minimum(first_row + fragment_row(2 * y), WorkTile::seqlen_q - 1))[0]; });
  };
  fetch(row_lse, lse), fetch(row_delta, delta);
  const Acc gain = dropout.gain(work.batch);
  const bool centers = any_lane(softmax.needs_centering(row_lse[0]) || softmax.needs_centering(row_lse[1]));
  if (centers) row_lse[0] = row_lse[1] = 0;
  engine.begin_work(work);
#pragma unroll 1
  for (int step = 0; step < work.steps(); ++step) {
    Acc s[Engine::block_n / 2], dp[Engine::block_n / 2];
    const int k_stage = engine.template wait_for_tile<0>(work, step);
    engine.template start_gemm_ss<0>(s, k_stage);
    const int v_stage = engine.template wait_for_tile<1>(work, step);
    engine.template start_gemm_ss<1>(dp, v_stage);
    const auto is_kept = dropout.template draw<Engine::block_n>(work, first_row, step);
    engine.template wait_for_gemms<1>(s);
    engine.begin_turn(s);
    softmax.bias_and_mask(s, work, first_row, step);
    if (centers) {
      Acc true_lse[2], row_residual[2];  // fetched again, so that the usual case holds no registers for them
      fetch(true_lse, lse), fetch(row_residual, residual);
      unrolled<Engine::block_n / 2>([&](int n) { s[n] = softmax.centered(s[n], true_lse[n / 2 % 2], row_residual[n / 2 % 2]); });
    }
    unrolled<Engine::block_n / 2>([&](int n) { s[n] = softmax.probability(s[n], row_lse[n / 2 % 2]); });  // now P
    engine.template wait_for_gemms<0>(dp);
    engine.release(v_stage);
    unrolled<Engine::block_n / 2>([&](int n) { s[n] *= multiply_add(is_kept(n) ? dp[n] : 0, gain, -row_delta[n / 2 % 2]); });  // now dS
    if constexpr (is_same<BiasOutput, NoOutput>) {
      softmax.zero_unselected(s, work, first_row, step);
      auto ds_fragment = engine.to_fragment(s);
      engine.end_turn(ds_fragment.words);
      engine.start_gemm_rs(dq, ds_fragment, k_stage);
      engine.template wait_for_gemms<0>(dq, ds_fragment.words);
    } else {
      engine.end_turn(s);
      dbias_output.set_scores(work, first_row, step, s);
    }
    engine.release(k_stage);
  }
  engine.end_work();
  for (int step = work.steps(); !is_same<BiasOutput, NoOutput> && step * Engine::block_n < WorkTile::seqlen_k; ++step) {
    const Acc zeros[Engine::block_n / 2] = {};  // for the masked keys, which the loop skipped
    dbias_output.set_scores(work, first_row, step, zeros);
  }
  unrolled<Engine::head_dim / 2>([&](int n) { dq[n] *= softmax.scale; });
  dq_output.run_epilogue(engine, work, dq);
}

// The backward pass for dK = scale dS^T Q and dV = P^T dO. It computes S and dP transposed: the rows
// are keys, and lse and delta belong to the columns.
template <typename Engine, typename WorkTile, typename Softmax, typename Dropout, typename Lse, typename Residual, typename Delta,
          typename KeyOutput, typename ValueOutput>
GC_INLINE void attention_backward_dkdv(Engine& engine, const WorkTile& work, const Softmax& softmax, const Dropout& dropout,
                                       Lse lse, Residual residual, Delta delta, KeyOutput dk_output, ValueOutput dv_output) {
  using Acc = typename Engine::Acc;
  const int first_row = work.first + 16 * engine.warp();
  Acc dk[Engine::head_dim / 2] = {}, dv[Engine::head_dim / 2] = {};
  const Acc gain = dropout.gain(work.batch);
  constexpr int width = sizeof(lse(0, 0, 0)) / sizeof(Acc);
  const auto read = [&](const auto& statistic, int step, int column) {
    const int query = work.stream_first(step) + column;
    return statistic(work.batch, work.stream_head(step), WorkTile::seqlen_q % Engine::block_n ? minimum(query, WorkTile::seqlen_q - width) : query);
  };
  // A step early, each lane reads two columns' statistics. That tells the warp whether to center
  // them, and brings them all into L1.
  static_assert(Engine::block_n <= 64);
  Acc next_lse[2], next_delta[2];
  Vector<int, 2> next_bits;
  const auto look_ahead = [&](int step) {
    next_bits = dropout.template load_ahead<Engine::block_n>(work, first_row, step);
    unrolled<2 / width>([&](int x) {
      const int column = threadIdx.x % 32 * 2 % Engine::block_n + x;
      const auto lses = read(lse, step, column), deltas = read(delta, step, column);
      unrolled<width>([&](int i) { next_lse[x + i] = lses[i], next_delta[x + i] = deltas[i]; });
    });
  };
  if (work.steps() > 0) look_ahead(0);
  engine.begin_work(work);
#pragma unroll 1
  for (int step = 0; step < work.steps(); ++step) {
    const auto fetch = [&](Acc (&into)[Engine::block_n / 4], const auto& statistic) {
      unrolled<Engine::block_n / 4 / width>([&](int x) {
        const auto vector = read(statistic, step, fragment_column(x * width / 2 * 4 + x * width % 2));
        unrolled<width>([&](int i) { into[x * width + i] = vector[i]; });
      });
    };
    // The test of the delta only keeps its load.
    const bool centers = any_lane(softmax.needs_centering(next_lse[0]) || softmax.needs_centering(next_lse[1]) || isnan(next_delta[0]));
    const auto bits = next_bits;
    look_ahead(minimum(step + 1, work.steps() - 1));
    Acc s[Engine::block_n / 2], dp[Engine::block_n / 2], columns[Engine::block_n / 4];
    fetch(columns, lse);
    const int q_stage = engine.template wait_for_tile<0>(work, step);
    engine.template start_gemm_ss<0>(s, q_stage);
    const int do_stage = engine.template wait_for_tile<1>(work, step);
    engine.template start_gemm_ss<1>(dp, do_stage);
    const auto is_kept = dropout.template draw<Engine::block_n>(work, first_row, step, bits);
    engine.template wait_for_gemms<1>(s);
    engine.begin_turn(s);
    softmax.bias_and_mask(s, work, first_row, step);
    if (centers) {
      Acc residuals[Engine::block_n / 4];
      fetch(residuals, residual);
      unrolled<Engine::block_n / 2>([&](int n) {
        s[n] = softmax.centered(s[n], columns[n / 4 * 2 + n % 2], residuals[n / 4 * 2 + n % 2]);
      });
      unrolled<Engine::block_n / 4>([&](int x) { columns[x] = 0; });
    }
    unrolled<Engine::block_n / 2>([&](int n) { s[n] = softmax.probability(s[n], columns[n / 4 * 2 + n % 2]); });  // now P
    fetch(columns, delta);
    engine.template wait_for_gemms<0>(dp);
    unrolled<Engine::block_n / 2>([&](int n) {
      dp[n] = s[n] * multiply_add(is_kept(n) ? dp[n] : 0, gain, -columns[n / 4 * 2 + n % 2]);  // now dS
      s[n] = is_kept(n) ? s[n] : 0;
    });
    softmax.zero_unselected(dp, work, first_row, step);
    auto p_fragment = engine.to_fragment(s), ds_fragment = engine.to_fragment(dp);
    engine.end_turn(p_fragment.words, ds_fragment.words);
    engine.start_gemm_rs(dk, ds_fragment, q_stage);
    engine.start_gemm_rs(dv, p_fragment, do_stage);
    engine.template wait_for_gemms<0>(dk, dv, p_fragment.words, ds_fragment.words);
    engine.release(q_stage);
    engine.release(do_stage);
  }
  engine.end_work();
  unrolled<Engine::head_dim / 2>([&](int n) { dk[n] *= softmax.scale, dv[n] *= gain; });
  dk_output.run_epilogue(engine, work, dk);
  dv_output.run_epilogue(engine, work, dv);
}

// P or dS as the A fragment of tensor cores: rounded, and four words to every 16 columns.
template <typename T, int Count>
struct PackedFragment {
  uint32_t words[Count / 2];

  PackedFragment() = default;
  GC_INLINE explicit PackedFragment(const float (&acc)[Count]) {
    unrolled<Count / 2>([&](int n) { words[n] = T::pack(acc[2 * n], acc[2 * n + 1]); });
  }
};

}  // namespace gc
