// The kernels' entry points for jax.ffi. cpu.py has checked shapes and types, and gives an empty
// array for an argument that is absent.
#include "attention.h"
#include "linear.h"
#include "rows.h"
#include "xla/ffi/api/ffi.h"

namespace jaxbart {

namespace ffi = xla::ffi;
using Numbers = ffi::Buffer<ffi::F32>;
using Booleans = ffi::Buffer<ffi::PRED>;
using Places = ffi::Buffer<ffi::S32>;

ThreadPool Borrow(ffi::ThreadPool& pool) {
  return {pool.num_threads(), [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

const float* OrNull(const Numbers& numbers) {
  return numbers.element_count() ? numbers.typed_data() : nullptr;
}

ffi::Error RunLinear(ffi::ThreadPool pool, Numbers x, ffi::AnyBuffer weight, Numbers scale,
                     Numbers bias, Booleans live, ffi::Result<Numbers> y, int32_t activation) {
  const Product product{
      .x = x.typed_data(),
      .weight = weight.untyped_data(),
      .scale = OrNull(scale),
      .bias = OrNull(bias),
      .y = y->typed_data(),
      .ins = weight.dimensions()[1],
      .outs = weight.dimensions()[0],
      .activation = Activation(activation),
  };
  const ffi::DataType type = weight.element_type();
  const auto linear = type == ffi::S8     ? Linear<int8_t>
                      : type == ffi::BF16 ? Linear<Bfloat16>
                      : type == ffi::F16  ? Linear<Float16>
                                          : Linear<float>;
  linear(Borrow(pool), product, live.typed_data(), live.element_count());
  return ffi::Error::Success();
}

ffi::Error RunAttention(ffi::ThreadPool pool, Numbers query, ffi::AnyBuffer key, Numbers key_scale,
                        ffi::AnyBuffer value, Numbers value_scale, Booleans mask, Numbers bias,
                        ffi::Result<Numbers> output) {
  const AttentionArguments arguments{
      .query = query.typed_data(),
      .key = key.untyped_data(),
      .value = value.untyped_data(),
      .key_scale = OrNull(key_scale),
      .value_scale = OrNull(value_scale),
      .mask = mask.typed_data(),
      .bias = OrNull(bias),
      .output = output->typed_data(),
      .batch = query.dimensions()[0],
      .heads = query.dimensions()[2],
      .queries = query.dimensions()[1],
      .keys = key.dimensions()[2],
      .width = query.dimensions()[3],
      .groups = mask.dimensions()[1],
      .group_size = mask.dimensions()[3],
      .bias_batch = std::max<int64_t>(bias.dimensions()[0], 1),
  };
  const ffi::DataType type = key.element_type();
  const auto attention = type == ffi::S8     ? Attention<int8_t>
                         : type == ffi::BF16 ? Attention<Bfloat16>
                                             : Attention<float>;
  attention(Borrow(pool), arguments);
  return ffi::Error::Success();
}

ffi::Error RunNormalize(ffi::ThreadPool pool, Numbers x, Numbers residual, Numbers scale,
                        Numbers bias, ffi::Result<Numbers> y, bool centre, float epsilon) {
  const int64_t width = scale.element_count();
  ParallelForRows(Borrow(pool), x.element_count() / width, width, [&](int64_t row) {
    const float* added = OrNull(residual) ? residual.typed_data() + row * width : nullptr;
    NormalizeRow(x.typed_data() + row * width, added, scale.typed_data(), OrNull(bias), width,
                 centre, epsilon, y->typed_data() + row * width);
  });
  return ffi::Error::Success();
}

ffi::Error RunLogSumExp(ffi::ThreadPool pool, Numbers x, ffi::Result<Numbers> y) {
  const int64_t size = x.dimensions().back();
  ParallelForRows(Borrow(pool), y->element_count(), size, [&](int64_t row) {
    y->typed_data()[row] = LogSumExp(x.typed_data() + row * size, size);
  });
  return ffi::Error::Success();
}

ffi::Error RunTopK(ffi::ThreadPool pool, Numbers x, ffi::Result<Numbers> best,
                   ffi::Result<Places> places) {
  const int64_t size = x.dimensions().back(), k = best->dimensions().back();
  ParallelForRows(Borrow(pool), x.element_count() / size, size, [&](int64_t row) {
    TopK(x.typed_data() + row * size, size, k, best->typed_data() + row * k,
         places->typed_data() + row * k);
  });
  return ffi::Error::Success();
}

auto WithPool() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

// All else is hidden, so that builds for two instruction sets can share a process.
#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_linear, RunLinear, WithPool()
    .Arg<Numbers>().Arg<ffi::AnyBuffer>().Arg<Numbers>().Arg<Numbers>().Arg<Booleans>()
    .Ret<Numbers>().Attr<int32_t>("activation"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_attention, RunAttention, WithPool()
    .Arg<Numbers>().Arg<ffi::AnyBuffer>().Arg<Numbers>().Arg<ffi::AnyBuffer>().Arg<Numbers>()
    .Arg<Booleans>().Arg<Numbers>().Ret<Numbers>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_normalize, RunNormalize, WithPool()
    .Arg<Numbers>().Arg<Numbers>().Arg<Numbers>().Arg<Numbers>()
    .Ret<Numbers>().Attr<bool>("centre").Attr<float>("epsilon"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_log_sum_exp, RunLogSumExp, WithPool()
    .Arg<Numbers>().Ret<Numbers>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbart_top_k, RunTopK, WithPool()
    .Arg<Numbers>().Ret<Numbers>().Ret<Places>());
// clang-format on

#pragma GCC visibility pop

}  // namespace jaxbart
