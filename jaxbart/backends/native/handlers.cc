// The kernels' entry points for jax.ffi. cpu.py has checked shapes and types.
#include "attention.h"
#include "linear.h"

namespace jaxbart {

using Numbers = ffi::Buffer<ffi::F32>;
using Booleans = ffi::Buffer<ffi::PRED>;

ffi::Error RunLinear(ffi::ThreadPool pool, Numbers x, ffi::AnyBuffer weight, Numbers scale,
                     Numbers bias, Booleans live, ffi::Result<Numbers> y) {
  const bool is_int8 = weight.element_type() == ffi::S8;
  const LinearArguments arguments{
      .x = x.typed_data(),
      .weight = weight.untyped_data(),
      .scale = is_int8 ? scale.typed_data() : nullptr,
      .bias = bias.typed_data(),
      .live = live.typed_data(),
      .y = y->typed_data(),
      .rows = int64_t(live.element_count()),
      .ins = weight.dimensions()[1],
      .outs = weight.dimensions()[0],
  };
  if (is_int8) Linear<Int8Math>(pool, arguments);
  else if (weight.element_type() == ffi::BF16) Linear<FloatMath<Bfloat16>>(pool, arguments);
  else if (weight.element_type() == ffi::F16) Linear<FloatMath<Float16>>(pool, arguments);
  else Linear<FloatMath<float>>(pool, arguments);
  return ffi::Error::Success();
}

ffi::Error RunAttention(ffi::ThreadPool pool, Numbers query, ffi::AnyBuffer key,
                        ffi::AnyBuffer value, Booleans mask, ffi::Result<Numbers> output) {
  const AttentionArguments arguments{
      .query = query.typed_data(),
      .key = key.untyped_data(),
      .value = value.untyped_data(),
      .mask = mask.untyped_data(),
      .output = output->typed_data(),
      .batch = query.dimensions()[0],
      .heads = query.dimensions()[1],
      .queries = query.dimensions()[2],
      .groups = mask.dimensions()[1],
      .keys = key.dimensions()[2],
      .width = query.dimensions()[3],
  };
  const int64_t queries_per_group = mask.dimensions()[3];
  if (key.element_type() == ffi::BF16) Attention<Bfloat16>(pool, arguments, queries_per_group);
  else Attention<float>(pool, arguments, queries_per_group);
  return ffi::Error::Success();
}

// All else is hidden, so that builds for two widths can share a process.
#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_linear, RunLinear,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Numbers>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Numbers>()
                                  .Arg<Numbers>()
                                  .Arg<Booleans>()
                                  .Ret<Numbers>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_attention, RunAttention,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Numbers>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Booleans>()
                                  .Ret<Numbers>());

#pragma GCC visibility pop

}  // namespace jaxbart
