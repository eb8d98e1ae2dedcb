// Attention in memory that is linear in the sequence, after Dao et al. (FlashAttention, 2022).
//
// A block owns some rows of the queries, or of the keys, and walks past the others. So the gradients
// take two kernels, and no atomics. An engine holds the tiles and multiplies them. Like tensor cores,
// it gives each warp 16 rows, and each lane pairs of neighbouring columns in two of them.
#pragma once

#include "product.cuh"
#include "team.cuh"

namespace gc {

enum Side { of_queries, of_keys };

// Of a lane's element `n`.
GC_INLINE int row_of(int n) { return threadIdx.x % 32 / 4 + n / 2 % 2 * 8; }
GC_INLINE int column_of(int n) { return n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2; }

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

  // Weights relative to a row's greatest score. Folded, each takes one FMA, whose rounded offset
  // gives all of them a common factor. That factor would overflow beside a huge peak, so there the
  // rate is a power of two, and the offset is exact. Scores so large differ by nothing or by much.
  struct Relative {
    S peak, rate, offset;

    GC_INLINE S weight(S score) const {
      return power_of_two(Folds ? multiply_add(score, rate, -offset) : (score - peak) * log2_e);
    }
    // Turns weights that are relative to an earlier peak into these.
    GC_INLINE S rescaling(const Relative& old) const {
      if constexpr (Folds) return power_of_two(old.rate == rate ? old.offset - offset : lowest);
      else return weight(old.peak);
    }
    GC_INLINE S log_of_factor() const { return Folds ? multiply_add(peak, rate, -offset) * (1 / log2_e) : 0; }
  };

  GC_INLINE Relative relative_to(S peak) const {
    const S rate = abs(peak) < 0x1p26f / scale ? scale * log2_e : __uint_as_float(__float_as_uint(scale) & 0x7f800000);
    return {peak, rate, peak * rate};
  }

  // In a gradient, a weight is exp(logit - normalizer). That rounds at the size of the normalizer,
  // which is harmless only while the error is far below a 16-bit weight's own. Other rows are
  // centered first, and are then left with a normalizer of zero.
  template <int Count>
  static GC_INLINE bool needs_centering(const S (&normalizers)[Count]) {
    S squares = 0;
    unrolled<Count>([&](int n) { squares = multiply_add(normalizers[n], normalizers[n], squares); });
    return !is_half<T> || !(squares < 1024 * 1024);
  }
  GC_INLINE S centered(S score, S normalizer, S residual) const {
    const S below = minimum(logit(score) - normalizer - residual, S(0));
    return Folds ? below * (1 / scale) : below;
  }
  GC_INLINE S weight(S score, S normalizer) const {
    return power_of_two(Folds ? multiply_add(score, scale * log2_e, -log2_e * normalizer) : (score - normalizer) * log2_e);
  }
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

// Each row keeps its greatest score so far, and rescales its sums when that grows. The normalizer
// is peak + log(total), and its residual is what rounding takes from that sum: beside a peak of
// -1e9, the whole logarithm.
template <typename Engine, typename Share, typename Scores, typename Output, typename Normalizer, typename Residual>
GC_INLINE void attend(Engine& engine, const Share& share, const Scores& rule,
                      Output output, Normalizer normalizer, Residual residual) {
  using S = typename Engine::Sum;
  const int first_row = share.first + 16 * engine.warp();
  S sums[Engine::size / 2] = {}, peaks[2] = {rule.lowest, rule.lowest}, totals[2] = {};
  engine.enter(share);
#pragma unroll 1
  for (int step = 0; step < share.steps(); ++step) {
    S scores[Engine::step / 2];
    const int keys = engine.template take<0>(share, step);
    engine.template start_scores<0>(scores, keys);
    engine.template await<0>(scores);
    engine.release(keys);
    rule.adjust(scores, share, first_row, step);

    Vector<S, 2> tops = {{scores[0], scores[2]}};
    unrolled<Engine::step / 2>([&](int n) { tops[n / 2 % 2] = maximum(tops[n / 2 % 2], scores[n]); });
    Team<4, 1>::combine(tops, [](S a, S b) { return maximum(a, b); });
    typename Scores::Relative rows[2];
    S factors[2];
    unrolled<2>([&](int y) {
      const S peak = maximum(peaks[y], tops[y]);
      rows[y] = rule.relative_to(peak == rule.lowest ? 0 : peak);
      factors[y] = rows[y].rescaling(rule.relative_to(peaks[y]));
      peaks[y] = peak, totals[y] *= factors[y];
    });
    unrolled<Engine::step / 2>([&](int n) { totals[n / 2 % 2] += scores[n] = rows[n / 2 % 2].weight(scores[n]); });
    unrolled<Engine::size / 2>([&](int n) { sums[n] *= factors[n / 2 % 2]; });

    auto weights = engine.weights(scores);
    const int values = engine.template take<1>(share, step);
    engine.start_sums(sums, weights, values);
    engine.template await<0>(sums, weights.words);
    engine.release(values);
  }
  engine.leave();
  unrolled<2>([&](int y) {
    Team<4, 1>::combine(totals[y], [](S a, S b) { return a + b; });
    if (const int query = first_row + row_of(2 * y); threadIdx.x % 4 == 0) {
      const S peak = rule.logit(peaks[y]), logarithm = log(totals[y]) - rule.relative_to(peaks[y]).log_of_factor();
      const S rounded = peak + logarithm;
      normalizer.set(share, query, 0, Vector<S, 1>::of(totals[y] == 0 ? S(infinity) : rounded));
      residual.set(share, query, 0, Vector<S, 1>::of(totals[y] == 0 ? 0 : peak - rounded + logarithm));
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
  const bool centers = rule.needs_centering(normalizers);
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
  engine.enter(share);
#pragma unroll 1
  for (int step = 0; step < share.steps(); ++step) {
    const auto fetch = [&](S (&into)[Engine::step / 4], const auto& statistic) {
      constexpr int width = sizeof(statistic(0, 0, 0)) / sizeof(S);
      unrolled<Engine::step / 4 / width>([&](int x) {
        const int query = share.other_first(step) + column_of(x * width / 2 * 4 + x * width % 2);
        const int inside = Share::queries % Engine::step ? minimum(query, Share::queries - width) : query;
        const auto vector = statistic(share.batch, share.other_head(step), inside);
        unrolled<width>([&](int i) { into[x * width + i] = vector[i]; });
      });
    };
    S scores[Engine::step / 2], changes[Engine::step / 2], columns[Engine::step / 4];
    fetch(columns, normalizer);
    const int queries = engine.template take<0>(share, step);
    engine.template start_scores<0>(scores, queries);
    const int grads = engine.template take<1>(share, step);
    engine.template start_scores<1>(changes, grads);
    const bool centers = rule.needs_centering(columns);
    engine.template await<1>(scores);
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

  GC_INLINE explicit PackedWeights(const float (&weights)[Count]) {
    unrolled<Count / 2>([&](int n) { words[n] = T::pack(weights[2 * n], weights[2 * n + 1]); });
  }
};

}  // namespace gc
