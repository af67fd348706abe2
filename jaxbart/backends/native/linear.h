// y = activation(x Wᵀ + bias), in the form that suits the number of rows.
//
// Floats are summed in one fixed order and integers exactly, so a row's result has the same bits
// whatever other rows are in the call.
#pragma once

#include <type_traits>

#include "dot_products.h"
#include "float_panels.h"
#include "int8_panels.h"

namespace jaxbart {

// Fewer rows would not repay the making of panels.
constexpr int kLeastInt8PanelRows = 32, kLeastFloatPanelRows = kMostDotRows;
// A taller tile widens each weight less often, where there are registers for it.
constexpr int kTallTileRows = kRegisters / 4;

// Multiplies those of `rows` rows that are `live`. The others cost nothing and come out as zeros.
template <typename Weight>
void Linear(const ThreadPool& pool, Product p, const bool* live, int64_t rows) {
  for (int64_t row = 0; row < rows; ++row) {
    if (live[row]) p.live.push_back(row);
    else std::fill_n(p.y + row * p.outs, p.outs, 0.0f);
  }
  if (p.live.empty()) return;
  if constexpr (std::is_same_v<Weight, int8_t>) {
    if (p.rows() >= kLeastInt8PanelRows) MultiplyByInt8Panels(pool, p);
    else MultiplyByDots<ByteDots>(pool, p);
  } else {
    if (p.rows() >= kLeastFloatPanelRows) MultiplyByFloatPanels<Weight>(pool, p);
    else if (p.rows() > 4) MultiplyByDots<FloatDots<Weight, kTallTileRows>>(pool, p);
    else MultiplyByDots<FloatDots<Weight, 4>>(pool, p);
  }
}

}  // namespace jaxbart
