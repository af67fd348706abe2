// y = x W^T * scale + bias, reading W as checkpoints store it, [out, in].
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
constexpr int kLeastInt8PanelRows = 20, kLeastFloatPanelRows = 64;

template <typename Math>
void Linear(ffi::ThreadPool& pool, const LinearArguments& a) {
  const std::vector<int64_t> places = FindLiveRows(a);
  if (places.empty()) return;
  if constexpr (std::is_same_v<Math, Int8Math>) {
    if (places.size() >= kLeastInt8PanelRows) {
      return MultiplyByInt8Panels(pool, a, PackRows<Math>(pool, a, places));
    }
  } else if (places.size() >= kLeastFloatPanelRows) {
    return MultiplyByFloatPanels<typename Math::Weight>(pool, a, places);
  }
  MultiplyByDots<Math>(pool, a, PackRows<Math>(pool, a, places));
}

}  // namespace jaxbart
