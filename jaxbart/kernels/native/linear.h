// y = x W^T * scale + bias, reading W as checkpoints store it, [out, in].
//
// Floats are summed in one fixed order and integers exactly, so a row's result has the same bits
// whatever other rows are in the call.
#pragma once

#include <type_traits>

#include "dot_products.h"
#include "panels.h"

namespace jaxbart {

constexpr int kLeastPanelRows = 20;  // Fewer would not repay the making of panels.

template <typename Math>
void Linear(ffi::ThreadPool& pool, const LinearArguments& a) {
  const PackedRows rows = PackRows<Math>(pool, a);
  if (std::is_same_v<Math, Int8Math> && rows.count >= kLeastPanelRows) {
    MultiplyByPanels(pool, a, rows);
  } else if (rows.count > 0) {
    MultiplyByDots<Math>(pool, a, rows);
  }
}

}  // namespace jaxbart
