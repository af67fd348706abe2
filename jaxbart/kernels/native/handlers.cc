// The kernels' entry points for jax.ffi. cpu.py has checked shapes and types.
#include "attention.h"
#include "linear.h"

namespace jaxbart {

using Floats = ffi::Buffer<ffi::F32>;
using Booleans = ffi::Buffer<ffi::PRED>;

ffi::Error RunLinear(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weight, Floats scale,
                     Floats bias, Booleans live, ffi::Result<Floats> y) {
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

ffi::Error RunAttention(ffi::ThreadPool pool, Floats query, ffi::AnyBuffer key,
                        ffi::AnyBuffer value, Booleans mask, ffi::Result<Floats> output) {
  const AttentionArguments arguments{
      .query = query.typed_data(),
      .key = key.untyped_data(),
      .value = value.untyped_data(),
      .mask = static_cast<const uint64_t*>(mask.untyped_data()),
      .output = output->typed_data(),
      .batch = query.dimensions()[0],
      .heads = query.dimensions()[1],
      .queries = query.dimensions()[2],
      .keys = key.dimensions()[2],
      .width = query.dimensions()[3],
  };
  if (key.element_type() == ffi::BF16) Attention<Bfloat16>(pool, arguments);
  else Attention<float>(pool, arguments);
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_linear, RunLinear,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Booleans>()
                                  .Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_attention, RunAttention,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<Floats>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<Booleans>()
                                  .Ret<Floats>());

}  // namespace jaxbart
