// Skipping the padding of a plan with dynamic sizes. Along an axis, the first `count` positions of every
// `Period` are live, and the host gives that count for each call.
#pragma once

#include "math.cuh"

namespace gc {

// How many of the `length` positions from `first` must be visited to reach all the live ones.
template <int64_t Period, typename Index>
GC_INLINE Index live_length(int64_t count, Index first, Index length) {
  const Index at = first % Index(Period);
  if (length > Index(Period) - at) return count > 0 ? length : 0;
  return maximum<Index>(minimum<Index>(Index(minimum(count, Period)) - at, length), 0);
}

// Numbers the tiles of `Unit` positions that hold any live one. Those lie within the first `per_period` of
// their period, and within the first `overall` of the axis.
template <typename Index, int64_t Extent, int Unit, int64_t Period>
class LiveTiles {
  static_assert(Period % Unit == 0);

 public:
  GC_INLINE LiveTiles(int64_t per_period, int64_t overall) : per_period_(tiles(minimum(per_period, Period))) {
    const Index end = minimum(overall, Extent);
    count = end / Index(Period) * per_period_ + minimum(tiles(end % Index(Period)), per_period_);
  }

  // Where a tile starts. Those from `count` on lie beyond the axis.
  GC_INLINE Index first(Index tile) const {
    if (tile >= count) return tiles(Extent) * Unit;
    if constexpr (Period >= Extent) return tile * Unit;
    else return tile / per_period_ * Index(Period) + tile % per_period_ * Unit;
  }

  Index count;

 private:
  static GC_INLINE Index tiles(Index positions) { return (positions + Unit - 1) / Unit; }

  Index per_period_;
};

}  // namespace gc
