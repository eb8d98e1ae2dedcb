// Attention in memory that is linear in the sequence, after Dao et al. (FlashAttention, 2022).
//
// A block owns some rows of the queries, or of the keys, and walks past the others. So the gradients
// take two kernels, and no atomics. An engine holds the tiles and multiplies them. Like tensor cores,
// it gives each warp 16 rows, and each lane pairs of neighbouring columns in two of them.
#pragma once

#include "gemm/common.cuh"
#include "thread_group.cuh"

namespace gc {

enum Side { of_queries, of_keys };

// Of a lane's element `n`.
GC_INLINE int row_of(int n) { return threadIdx.x % 32 / 4 + n / 2 % 2 * 8; }
GC_INLINE int column_of(int n) { return n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2; }

GC_INLINE bool any_lane(bool vote) { return __ballot_sync(~0u, vote); }

template <int Count, typename Visit>
GC_INLINE void unrolled(Visit visit) {
#pragma unroll
  for (int n = 0; n < Count; ++n) visit(n);
}

// The rows that a block owns, and its steps past the others. Keys meet all the heads that share them.
template <int Batch, int Heads, int KeyHeads, int Queries, int Keys, bool Causal, Side Owns, int Rows, int Step>
struct Share {
  static constexpr int queries = Queries, keys = Keys, group = Heads / KeyHeads;
  static constexpr bool owns_keys = Owns == of_keys;
  int batch, head, first, length;
  int begin, steps_a_head;

  GC_INLINE int steps() const { return steps_a_head * (owns_keys ? group : 1); }
  GC_INLINE int other_head(int step) const { return owns_keys ? head * group + lap(step) : head / group; }
  GC_INLINE int other_first(int step) const { return begin + (step - lap(step) * steps_a_head) * Step; }
  GC_INLINE bool is_masked(int query, int key) const {
    return key >= length || (Causal && key > query) || (owns_keys && Queries % Step && query >= Queries);
  }

  // The longest come first. With `Pairs`, each is followed by as short a one.
  template <int Blocks, bool Pairs, typename Length, typename Visit>
  static GC_INLINE void for_each(int block, Length length, Visit visit) {
    constexpr int heads = owns_keys ? KeyHeads : Heads, tiles = ((owns_keys ? Keys : Queries) + Rows - 1) / Rows;
    constexpr int members = 1 + Pairs, units = (tiles + Pairs) / members;
#pragma unroll 1
    for (int turn = 0, unit; (unit = block + turn / members * Blocks) < Batch * heads * units; ++turn) {
      const int own = unit % units, rank = turn % members ? tiles - 1 - own : own, batch = unit / units / heads;
      if (turn % members && rank == own) continue;
      const int first = (owns_keys ? rank : tiles - 1 - rank) * Rows, seen = minimum(length(batch)[0], Keys);
      const int begin = owns_keys && Causal ? first / Step * Step : 0;
      const int end = owns_keys ? (first < seen ? Queries : 0) : Causal ? minimum(seen, first + Rows) : seen;
      visit(Share{batch, unit / units % heads, first, seen, begin, (maximum(end - begin, 0) + Step - 1) / Step});
    }
  }

 private:
  GC_INLINE int lap(int step) const { return owns_keys && group > 1 ? step / steps_a_head : 0; }
};

// From products to weights. With `Folds` there is no bias, and the scale waits for the exponent.
template <typename T, bool Folds, typename Bias>
struct Scores {
  using S = Wide<T>;
  static constexpr bool folds = Folds;
  static constexpr S log2_e = 1.4426950408889634074, lowest = -infinity;
  S scale;
  Bias bias;

  template <typename Share, int Count>
  GC_INLINE void adjust(S (&scores)[Count], const Share& share, int first_row, int step) const {
    const int first = share.other_first(step), head = Share::owns_keys ? share.other_head(step) : share.head;
    const auto query = [&](int n) { return Share::owns_keys ? first + column_of(n) : first_row + row_of(n); };
    const auto key = [&](int n) { return Share::owns_keys ? first_row + row_of(n) : first + column_of(n); };
    if constexpr (!Folds) {
      unrolled<Count>([&](int n) {
        const S term = bias(share.batch, head, minimum(query(n), Share::queries - 1), minimum(key(n), Share::keys - 1))[0];
        scores[n] = term == lowest ? lowest : multiply_add(scores[n], scale, term);
      });
    }
    const int last = first + 2 * Count - 1;
    const bool is_at_edge = Share::owns_keys ? share.is_masked(first, first_row + 15) || share.is_masked(last, 0)
                                             : share.is_masked(first_row, last);
    if (is_at_edge) unrolled<Count>([&](int n) { scores[n] = share.is_masked(query(n), key(n)) ? lowest : scores[n]; });
  }

  GC_INLINE S logit(S score) const { return Folds ? score * scale : score; }
  static GC_INLINE S exponential(S x) { return power_of_two(x * log2_e); }
  GC_INLINE S weight(S score, S shift) const {
    if constexpr (Folds) return power_of_two(multiply_add(score, scale * log2_e, -log2_e * shift));
    else return exponential(score - shift);
  }

  // `weight` rounds at the size of the shift, as a normalizer does. That is harmless only while the
  // error is far below a 16-bit weight's own. Other scores are centered first, and need no shift.
  static GC_INLINE bool needs_centering(S shift) { return !is_half<T> || !(abs(shift) < 512); }
  GC_INLINE S centered(S score, S shift, S residual = 0) const {
    const S below = minimum(logit(score) - shift - residual, S(slack));
    return Folds ? below * (1 / scale) : below;
  }

  // How far a logit may pass its row's peak, and a little less than its weight, which float16 holds.
  static constexpr S slack = is_half<T> ? 8 : 0, heaviest = 2900;
};

template <typename T, int Width, int Length, int Size, int64_t BatchStride, int64_t HeadStride, int64_t TimeStride>
struct Result {
  T* memory;

  template <typename Share>
  GC_INLINE void set(const Share& share, int time, int at, const Vector<Wide<T>, Width>& values) const {
    if (time < Length && at < Size) store(memory + share.batch * BatchStride + share.head * HeadStride + time * TimeStride + at, values);
  }

  template <typename Engine, typename Share, int Count>
  GC_INLINE void deliver(const Engine& engine, const Share& share, const Wide<T> (&sums)[Count]) const {
    const auto storing = [&](int time, int at) {
      return [&, time, at](const Vector<Wide<T>, Width>& values) { set(share, time, at, values); };
    };
    deliver_strip<T, Width, 2 * Count, 1>(sums, engine.strip(), storing, share.first + 16 * engine.warp(), 0);
  }
};

struct Unwanted {
  template <typename... Anything> GC_INLINE void set(const Anything&...) const {}
  template <typename... Anything> GC_INLINE void deliver(const Anything&...) const {}
};

// An online softmax. Each row keeps a peak, and rescales its sums only when a logit passes that by more
// than the slack. After the first step that is rare, so the weights are tried with the old peak, and
// the greatest scores are sought only if one of them is too heavy.
//
// The normalizer is peak + log(total). Its residual is what rounding takes from that sum: beside a
// peak of -1e9, the whole logarithm.
template <typename Engine, typename Share, typename Scores, typename Output, typename Normalizer, typename Residual>
GC_INLINE void attend(Engine& engine, const Share& share, const Scores& rule,
                      Output output, Normalizer normalizer, Residual residual) {
  using S = typename Engine::Sum;
  const int first_row = share.first + 16 * engine.warp();
  S sums[Engine::size / 2] = {}, peaks[2] = {rule.lowest, rule.lowest}, shifts[2] = {}, totals[2] = {};
  bool is_settled = false;  // every row of the warp has a peak that serves as its shift
  engine.enter(share);
#pragma unroll 1
  for (int step = 0; step < share.steps(); ++step) {
    S scores[Engine::step / 2];
    const int keys = engine.template take<0>(share, step);
    engine.template start_scores<0>(scores, keys);
    engine.template await<0>(scores);
    engine.release(keys);
    rule.adjust(scores, share, first_row, step);

    engine.begin_turn(scores);
    decltype(engine.weights(scores)) weights;
    S added[2];
    const auto exponentiate = [&] {
      S powers[Engine::step / 2];
      added[0] = added[1] = 0;
      unrolled<Engine::step / 2>([&](int n) { added[n / 2 % 2] += powers[n] = rule.weight(scores[n], shifts[n / 2 % 2]); });
      weights = engine.weights(powers);
    };
    if (is_settled) {
      exponentiate();
      is_settled = !any_lane(!(added[0] < rule.heaviest && added[1] < rule.heaviest));
    }
    if (!is_settled) {
      Vector<S, 2> tops = {{scores[0], scores[2]}};
      unrolled<Engine::step / 2>([&](int n) { tops[n / 2 % 2] = maximum(tops[n / 2 % 2], scores[n]); });
      Team<4, 1>::combine(tops, [](S a, S b) { return maximum(a, b); });
      S factors[2];
      bool centers[2];
      unrolled<2>([&](int y) {
        const S top = rule.logit(tops[y]), peak = top - peaks[y] <= rule.slack ? peaks[y] : maximum(peaks[y], top);
        shifts[y] = peak == rule.lowest ? 0 : peak;
        factors[y] = rule.exponential(peaks[y] - shifts[y]);
        peaks[y] = peak, totals[y] *= factors[y];
        centers[y] = rule.folds && rule.needs_centering(shifts[y]);
      });
      unrolled<Engine::size / 2>([&](int n) { sums[n] *= factors[n / 2 % 2]; });
      if (centers[0] || centers[1]) {
        unrolled<Engine::step / 2>([&](int n) { scores[n] = centers[n / 2 % 2] ? rule.centered(scores[n], shifts[n / 2 % 2]) : scores[n]; });
        unrolled<2>([&](int y) { shifts[y] = centers[y] ? 0 : shifts[y]; });
      }
      exponentiate();
      is_settled = rule.slack > 0 && !any_lane(centers[0] || centers[1] || peaks[0] == rule.lowest || peaks[1] == rule.lowest);
    }
    engine.end_turn(weights.words);
    unrolled<2>([&](int y) { totals[y] += added[y]; });

    const int values = engine.template take<1>(share, step);
    engine.start_sums(sums, weights, values);
    engine.template await<0>(sums, weights.words);
    engine.release(values);
  }
  engine.leave();
  unrolled<2>([&](int y) {
    Team<4, 1>::combine(totals[y], [](S a, S b) { return a + b; });
    if (const int query = first_row + row_of(2 * y); threadIdx.x % 4 == 0) {
      const S logarithm = log(totals[y]), rounded = peaks[y] + logarithm;
      normalizer.set(share, query, 0, Vector<S, 1>::of(totals[y] == 0 ? S(infinity) : rounded));
      residual.set(share, query, 0, Vector<S, 1>::of(totals[y] == 0 ? 0 : peaks[y] - rounded + logarithm));
    }
    totals[y] = totals[y] == 0 ? 0 : 1 / totals[y];
  });
  unrolled<Engine::size / 2>([&](int n) { sums[n] *= totals[n / 2 % 2]; });
  output.deliver(engine, share, sums);
}

// A score's gradient is weight * (grad · value - delta), where delta = grad · output.
template <typename Engine, typename Share, typename Scores, typename Normalizer, typename Residual, typename Delta, typename Queries>
GC_INLINE void pull_back_to_queries(Engine& engine, const Share& share, const Scores& rule,
                                    Normalizer normalizer, Residual residual, Delta delta, Queries result) {
  using S = typename Engine::Sum;
  const int first_row = share.first + 16 * engine.warp();
  S sums[Engine::size / 2] = {}, normalizers[2], deltas[2];
  const auto fetch = [&](S (&into)[2], const auto& statistic) {
    unrolled<2>([&](int y) { into[y] = statistic(share.batch, share.head, minimum(first_row + row_of(2 * y), Share::queries - 1))[0]; });
  };
  fetch(normalizers, normalizer), fetch(deltas, delta);
  const bool centers = any_lane(rule.needs_centering(normalizers[0]) || rule.needs_centering(normalizers[1]));
  if (centers) normalizers[0] = normalizers[1] = 0;
  engine.enter(share);
#pragma unroll 1
  for (int step = 0; step < share.steps(); ++step) {
    S scores[Engine::step / 2], changes[Engine::step / 2];
    const int keys = engine.template take<0>(share, step);
    engine.template start_scores<0>(scores, keys);
    const int values = engine.template take<1>(share, step);
    engine.template start_scores<1>(changes, values);
    engine.template await<1>(scores);
    engine.begin_turn(scores);
    rule.adjust(scores, share, first_row, step);
    if (centers) {
      S large[2], small[2];  // fetched again, so that the usual case holds no registers for them
      fetch(large, normalizer), fetch(small, residual);
      unrolled<Engine::step / 2>([&](int n) { scores[n] = rule.centered(scores[n], large[n / 2 % 2], small[n / 2 % 2]); });
    }
    unrolled<Engine::step / 2>([&](int n) { scores[n] = rule.weight(scores[n], normalizers[n / 2 % 2]); });
    engine.template await<0>(changes);
    engine.release(values);
    unrolled<Engine::step / 2>([&](int n) { scores[n] *= changes[n] - deltas[n / 2 % 2]; });
    auto slopes = engine.weights(scores);
    engine.end_turn(slopes.words);
    engine.start_sums(sums, slopes, keys);
    engine.template await<0>(sums, slopes.words);
    engine.release(keys);
  }
  engine.leave();
  unrolled<Engine::size / 2>([&](int n) { sums[n] *= rule.scale; });
  result.deliver(engine, share, sums);
}

// The same, transposed: the rows are keys, and the statistics belong to the columns.
template <typename Engine, typename Share, typename Scores, typename Normalizer, typename Residual, typename Delta,
          typename Keys, typename Values>
GC_INLINE void pull_back_to_keys(Engine& engine, const Share& share, const Scores& rule,
                                 Normalizer normalizer, Residual residual, Delta delta, Keys keys, Values values) {
  using S = typename Engine::Sum;
  const int first_row = share.first + 16 * engine.warp();
  S of_keys[Engine::size / 2] = {}, of_values[Engine::size / 2] = {};
  constexpr int width = sizeof(normalizer(0, 0, 0)) / sizeof(S);
  const auto read = [&](const auto& statistic, int step, int column) {
    const int query = share.other_first(step) + column;
    return statistic(share.batch, share.other_head(step), Share::queries % Engine::step ? minimum(query, Share::queries - width) : query);
  };
  // A step early, each lane reads two columns' statistics. That tells the warp whether to center
  // them, and brings them all into L1.
  static_assert(Engine::step <= 64);
  S next_normalizers[2], next_deltas[2];
  const auto look_ahead = [&](int step) {
    unrolled<2 / width>([&](int x) {
      const int column = threadIdx.x % 32 * 2 % Engine::step + x;
      const auto normalizers = read(normalizer, step, column), deltas = read(delta, step, column);
      unrolled<width>([&](int i) { next_normalizers[x + i] = normalizers[i], next_deltas[x + i] = deltas[i]; });
    });
  };
  if (share.steps() > 0) look_ahead(0);
  engine.enter(share);
#pragma unroll 1
  for (int step = 0; step < share.steps(); ++step) {
    const auto fetch = [&](S (&into)[Engine::step / 4], const auto& statistic) {
      unrolled<Engine::step / 4 / width>([&](int x) {
        const auto vector = read(statistic, step, column_of(x * width / 2 * 4 + x * width % 2));
        unrolled<width>([&](int i) { into[x * width + i] = vector[i]; });
      });
    };
    // The test of the delta only keeps its load.
    const bool centers = any_lane(rule.needs_centering(next_normalizers[0]) || rule.needs_centering(next_normalizers[1]) || isnan(next_deltas[0]));
    look_ahead(minimum(step + 1, share.steps() - 1));
    S scores[Engine::step / 2], changes[Engine::step / 2], columns[Engine::step / 4];
    fetch(columns, normalizer);
    const int queries = engine.template take<0>(share, step);
    engine.template start_scores<0>(scores, queries);
    const int grads = engine.template take<1>(share, step);
    engine.template start_scores<1>(changes, grads);
    engine.template await<1>(scores);
    engine.begin_turn(scores);
    rule.adjust(scores, share, first_row, step);
    if (centers) {
      S residuals[Engine::step / 4];
      fetch(residuals, residual);
      unrolled<Engine::step / 2>([&](int n) {
        scores[n] = rule.centered(scores[n], columns[n / 4 * 2 + n % 2], residuals[n / 4 * 2 + n % 2]);
      });
      unrolled<Engine::step / 4>([&](int x) { columns[x] = 0; });
    }
    unrolled<Engine::step / 2>([&](int n) { scores[n] = rule.weight(scores[n], columns[n / 4 * 2 + n % 2]); });
    fetch(columns, delta);
    engine.template await<0>(changes);
    unrolled<Engine::step / 2>([&](int n) { changes[n] = scores[n] * (changes[n] - columns[n / 4 * 2 + n % 2]); });
    auto weights = engine.weights(scores), slopes = engine.weights(changes);
    engine.end_turn(weights.words, slopes.words);
    engine.start_sums(of_keys, slopes, queries);
    engine.start_sums(of_values, weights, grads);
    engine.template await<0>(of_keys, of_values, weights.words, slopes.words);
    engine.release(queries);
    engine.release(grads);
  }
  engine.leave();
  unrolled<Engine::size / 2>([&](int n) { of_keys[n] *= rule.scale; });
  keys.deliver(engine, share, of_keys);
  values.deliver(engine, share, of_values);
}

// Weights as tensor cores take their first operand: rounded, and four words to every 16 columns.
template <typename T, int Count>
struct PackedWeights {
  uint32_t words[Count / 2];

  PackedWeights() = default;
  GC_INLINE explicit PackedWeights(const float (&weights)[Count]) {
    unrolled<Count / 2>([&](int n) { words[n] = T::pack(weights[2 * n], weights[2 * n + 1]); });
  }
};

}  // namespace gc
